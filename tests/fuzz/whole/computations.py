"""What a program computes. Each function takes the writer and a term, and returns an expression built on that term."""

from tests.fuzz.whole.writer import STEP, WIDTHS, Refused

ACTIVATIONS = (
    "ReLU()",
    "ReLU()",
    "SiLU()",
    "GELU()",
    "Tanh()",
    "PReLU()",
    "LeakyReLU(0.2)",
    "ELU()",
    "ReLU(inplace=True)",
)
UNARY = (
    *(
        "{a}.relu()",
        "{a}.sigmoid()",
        "{a}.tanh()",
        "{a}.abs()",
        "(-{a})",
        "(0.3 - 1.7 * {a})",
        "{a}.clamp(-0.5, 1)",
    ),
    *(
        "functional.silu({a})",
        "functional.gelu({a})",
        "functional.softplus({a})",
        "functional.logsigmoid({a})",
    ),
    *(
        "functional.dropout({a}, 0.3)",
        "functional.dropout({a}, 0.5)",
        "functional.dropout({a}, training=False)",
    ),
    *("functional.dropout({a} * 2, 0.3, inplace=True)", "({a} + torch.rand({a}.shape).to({a}.dtype))"),
    *("{a}.detach()", "{a}.clone()", "{a}.contiguous()", "{a}.pow(2)", "({a} * (1 + step))"),
    *("({a}.abs() + 0.5).pow(0.3)", "({a}.sigmoid() ** (1 + {a}.tanh()))"),
    *("{a}.atan()", "({a} + {a}.detach().sign().log()).nan_to_num(1, 2, 3)"),
    *("Reversed.apply({a})", "Tripled.apply({a} + 1)", "({a}.double() * 1.1).to({a}.dtype)"),
)
OVER_FEATURES = (
    *("{a}.sum(-1, keepdim=True)", "{a}.sum(dim=-1).unsqueeze(-1)", "{a}.mean(-1, keepdim=True)"),
    *("{a}.norm(dim=-1, keepdim=True)", "{a}.norm(p=1, dim=-1)[..., None]", "{a}.amax(-1, keepdim=True)"),
    *("functional.normalize({a}, dim=-1)", "functional.normalize({a}, p=1.0, dim=-1)"),
    *("{a}.mean(-1, keepdim=True).repeat(1, 4)", "{a}.repeat(1, 2)"),
    *("{a}.var(-1, keepdim=True)", "({a} / ({a}.std(-1, keepdim=True) + 1))", "{a}.logsumexp(-1)[..., None]"),
    *("functional.glu({a})", "functional.pad({a}, (1, 2))"),
    *("{a}.softmax(-1)", "{a}.log_softmax(-1)", "({a} - {a}.mean(-2, keepdim=True))"),
)
BINARY = (
    *("({a} + {b})", "({a} + {b})", "({a} - {b})", "({a} * {b})", "({b} * {a})", "({a}.sigmoid() * {b})"),
    *("({a} * {b}).sum(-1, keepdim=True)", "({a} / ({b}.square() + 1))", "torch.maximum({a}, {b})"),
    *("torch.where({b} > 0.1, {a}, 0.5)", "functional.cosine_similarity({a}, {b}, dim=-1).unsqueeze(-1)"),
    *("torch.einsum('...i,...i->...', {a}, {b})[..., None]", "({a}[..., None, :] @ {b}[..., None])[..., 0]"),
    "functional.pairwise_distance({a}, {b}, keepdim=True)",
    *("functional.smooth_l1_loss({a}, {b}, reduction='none')", "({a} * functional.mse_loss({a}, {b}))"),
    "torch.einsum('...hi,...hi->...h', {a}.unflatten(-1, (2, -1)), {b}.unflatten(-1, (2, -1)))",
)
VIEWS = (
    *(
        "{a}[..., 1:]",
        "{a}[..., ::2]",
        "{a}[..., :4, :]",
        "{a}[..., 1::2, :]",
        "{a}[:]",
        "{a}.view({a}.shape)",
    ),
    *(
        "{a}.chunk(2, -1)[-1]",
        "{a}.split(3, -1)[0]",
        "{a}.chunk(2, -2)[0]",
        "{a}.mT.contiguous().mT",
        "{a}.mT",
    ),
    *("{a}.unsqueeze(0)", "{a}.expand(2, -1, -1)", "{a}[0]", "{a}.flatten(0, -2)", "{a}.data"),
    "{a}.unflatten(-1, (2, -1)).sum(-2)",
)


def _rows(a, selection):
    return f"{a}[{':, ' * a.dim}{selection}]"


def gather(writer, a):
    rows = writer.index(a.rows, writer.nodes if a.rows < 6 and writer.chance(0.5) else writer.edges)
    forms = [
        *[_rows(a, rows)] * 4,
        f"{a}[..., {rows}, :]",
        f"{a}[{':, ' * a.dim}{rows}, {writer.choice([':', '...', ':-1', '1::2'])}]",
        f"{a}.index_select({a.dim}, {rows})",
        f"torch.index_select({a}, -2, {rows})",
        _rows(a, f"{rows} - {writer.size(a.rows)}"),
        _rows(a, f"{rows} - 1"),
        _rows(a, writer.choice([f"{rows}.tolist()", f"{rows}.numpy()", f"{rows}.unique()"])),
    ]
    if not a.dim:
        forms += [
            f"functional.embedding({rows}, {a})",
            f"functional.embedding({rows}, {a}, padding_idx=0)",
            f"{a}[torch.stack([{rows}, {rows}.flip(0)])]",
            f"{a}[{rows}.view(-1, 2)].sum(1)",
            f"{a}.gather(0, {rows}.long()[:, None].expand(-1, {a.width}))",
            f"torch.gather({a}, 0, {rows}.long()[:, None].repeat(1, {a.width}))",
            f"torch.take_along_dim({a}, {rows}.long()[:, None], 0)",
            f"Product.apply({a}, {rows})",
        ]
    return writer.choice(forms)


def _mask(writer, rows):
    return writer.define("i", f"index({next(writer.serial)} + step, 3, {writer.size(rows)}) == 0")


def masked(writer, a):
    return _rows(a, _mask(writer, a.rows))


def few_rows(writer, a):
    """Only these need to be computed."""
    count = max(2, a.rows // 5)
    if writer.chance(0.4) and not a.dim:
        return f"{a}[:{count}]"
    return _rows(a, writer.index(a.rows, count)) if writer.chance(0.6) else masked(writer, a)


def look_up(writer, a):
    options = writer.choice(
        [*[""] * 5, ", padding_idx=1", ", max_norm=1.0", ", sparse=True", ", scale_grad_by_freq=True"]
    )
    table = writer.module(f"nn.Embedding({writer.nodes}, {a.width}{options})")
    return f"({a} {writer.choice('+-*')} {table}({writer.index(writer.nodes, a.rows)}))"


def _in_pieces(writer, a):
    """One gather for both ends, which the program then takes apart."""
    indices = ", ".join(f"{writer.index(a.rows, writer.edges)}.long()" for _ in range(2))
    dim = writer.choice([0, 0, 1])
    join = writer.choice(["stack", "stack", "cat"]) if dim == 0 else "stack"
    both = f"{a}[torch.{join}([{indices}], {dim})]"
    if dim and writer.chance(0.4):
        both = f"{a}[torch.stack([{indices}]).t()]"
    if writer.chance(0.5):  # so that the program may write to it, or use it whole too
        both = writer.define("v", both)
    if join == "cat":
        ends = writer.choice(["*both.chunk(2)", "both[:len(both) // 2], both[len(both) // 2:]"])
    elif writer.chance(0.4):
        forms = [
            f"prod({dim})",
            f"sum({dim})",
            f"diff(dim={dim}).squeeze({dim})",
            f"flatten({dim}, {dim + 1})",
        ]
        return f"{both}.{writer.choice(forms)}"
    else:
        ends = writer.choice([f"*both.unbind({dim})", f"both.select({dim}, 0), both.select({dim}, -1)"])
    form = writer.choice([*BINARY, "torch.cat([{a}, {b}], -1)"]).format(a="one", b="other")
    return f"(lambda both: (lambda one, other: {form})({ends}))({both})"


def _in_halves(writer, a):
    """The same ops on two sets of pairs, such as positive and negative links, whose rows are then joined."""
    form = writer.choice([*BINARY[:9], "torch.cat([{a}, {b}], -1)"])
    form = writer.choice(["{}", "{}.relu()", writer.module(f"nn.Linear({a.width}, 16)") + "({})"]).format(
        form
    )
    tables = [writer.choice([a, a, writer.like(a.shape)]) for _ in range(4)]
    ends = [
        f"{table}[{writer.index(a.rows, writer.edges)}[{half}::2]]"
        for table, half in zip(tables, "0011", strict=True)
    ]
    halves = f"[{form.format(a=ends[0], b=ends[1])}, {form.format(a=ends[2], b=ends[3])}]"
    return writer.choice([*[f"torch.cat({halves})"] * 3, f"torch.stack({halves})"])


def both_ends(writer, a):
    """A link decoder's input, or an edge MLP's."""
    if writer.chance(0.12) and not a.dim:
        return _in_halves(writer, a)
    if writer.chance(0.15) and a.rows == writer.nodes:
        known = f"index({next(writer.serial)}, {a.rows}, 2, 12)"
        pairs = writer.define("i", f"negative_sampling({known}, {a.rows}, 9)", STEP)
        ends = [_rows(a, f"{pairs}[{end}]") for end in range(2)]
    elif writer.chance(0.25) and not a.dim:
        return _in_pieces(writer, a)
    else:
        ends = [gather(writer, a), gather(writer, a)]
    form = writer.choice([*BINARY, *["torch.cat([{a}, {b}], -1)"] * 6])
    return form.format(a=ends[0], b=ends[1])


def reduce(writer, a):
    count = writer.nodes if a.rows != writer.nodes else writer.choice([3, writer.nodes])
    rows = writer.index(count, a.rows)
    shape = (*a.shape[:-2], count, a.width)
    zeros = writer.choice([f"torch.zeros({shape}, dtype={a}.dtype)", f"{a}.new_zeros({shape})"])
    start = writer.like(shape) if writer.chance(0.25) else None
    spread = f"{rows}.long().view(-1, 1).expand({list(a.shape[:-2])} + [-1, {a.width}])"
    how = writer.choice(["sum", "sum", "mean", "max", "min"])
    pool = writer.choice(["add", "mean", "max"])
    return writer.choice(
        [
            f"{start or zeros}.index_add({a.dim}, {rows}, {a})",
            f"{f'{start}.clone()' if start else zeros}.index_add_({a.dim}, {rows}, {a})",
            f"torch.index_add({start or zeros}, {a.dim}, {rows}, {a}, alpha=-0.5)",
            f"{start or zeros}.scatter_add({a.dim}, {spread}, {a})",
            f"{zeros}.scatter_add_({a.dim}, {spread}, {a})",
            f"{start or zeros}.scatter_reduce({a.dim}, {spread}, {a}, 'sum', include_self=True)",
            f"{start or zeros}.scatter_reduce({a.dim}, {spread}, {a}, 'amax', include_self={writer.chance(0.5)})",
            f"{zeros}.scatter_reduce({a.dim}, {spread}, {a}, '{writer.choice(['sum', 'mean'])}', include_self=False)",
            f"{zeros}.index_reduce({a.dim}, {rows}, {a}, '{writer.choice(['amin', 'mean'])}', include_self=False)",
            f"{start or zeros}.index_put(({rows},), {a}, accumulate=True)",
            f"scatter({a}, {rows}, {a.dim}, {count}, '{how}')",
            f"scatter({a}, {rows}, dim=-2, reduce='{how}')",
            f"global_{pool}_pool({a}, {rows}{writer.choice(['', f', {count}'])})",
            f"softmax({a}, {rows}, num_nodes={count}, dim={a.dim})",
        ]
    )


def linear(writer, a):
    width = writer.choice([a.width, writer.width, writer.choice(WIDTHS)])
    if writer.chance(0.3):
        forms = [
            "{a} @ {w}",
            "{a} @ {w}",
            "torch.einsum('...i,io->...o', {a}, {w})",
            "({a} @ {w}[:, 0])[..., None]",
        ]
        return f"({writer.choice(forms).format(a=a, w=writer.table(a.width, width))} / {a.width**0.5:.1f})"
    if writer.chance(0.1) and not (a.dim or a.width % 2):
        return f"torch.einsum('ehd,hd->eh', {a}.unflatten(1, (2, -1)), {writer.table(2, a.width // 2)})"
    if writer.chance(0.2) and not (a.dim or a.width % 2):
        return f"{writer.module(f'nn.Linear({a.width // 2}, {width})')}({a}.unflatten(1, (2, -1))).flatten(1)"
    if writer.chance(0.1):
        return f"{writer.module(f'nn.Bilinear({a.width}, {a.width}, 1)')}({a}, {writer.like(a.shape)})"
    return f"{writer.module(f'nn.Linear({a.width}, {width}, bias={writer.chance(0.8)})')}({a})"


def typed_linear(writer, a):
    """Each row is multiplied by the matrix of its type."""
    if a.dim:
        raise Refused
    types = writer.choice([2, 3])
    width = writer.choice([a.width, writer.width])
    table = f"{writer.table(types, a.width * width)}.view({types}, {a.width}, {width})"
    index = writer.index(types, a.rows)
    matrices = writer.choice([f"{table}[{index}]", f"torch.index_select({table}, 0, {index})"])
    transposes = f"{table}.mT.contiguous()[{index}]"
    forms = [
        f"torch.bmm({a}.unsqueeze(1), {matrices}).squeeze(1)",
        f"({matrices}.mT @ {a}[..., None])[..., 0]",
        f"torch.einsum('ei,eio->eo', {a}, {matrices})",
        f"torch.einsum('ei,eoi->eo', {a}, {transposes})",
        f"{transposes}.bmm({a}.unsqueeze(2)).flatten(1)",
    ]
    return f"({writer.choice(forms)} / {a.width**0.5:.1f})"


def in_groups(writer, a):
    """Three rows make a group, as a node's negatives do."""
    if a.dim or a.rows % 3:
        raise Refused
    members = f"{a}.reshape(-1, 3, {a.width})"
    shared = writer.choice([f"{writer.like(a.shape)}[::3]", f"{a}[{writer.index(a.rows, a.rows // 3)}]"])
    forms = [
        f"({members} * {shared}[:, None]).sum(-1)",
        f"({shared}.unsqueeze(1) - {members}).tanh().flatten(0, 1)",
        f"torch.bmm({members}, {shared}.unsqueeze(2)).squeeze(2)",
        f"torch.einsum('bd,bkd->bk', {shared}, {members})",
        f"{members}.{writer.choice(['sum', 'mean', 'amax', 'amin'])}(1)",
        f"{members}.{writer.choice(['max', 'min'])}(1).values",
        f"{members}.flatten(1).tanh()",
        f"({members}.softmax(1) * {members}).sum(1)",
        f"torch.einsum('bk,bkd->bd', {members}.sum(2).softmax(1), {members})",
        f"({members}[:, None, :, 0].contiguous() @ {members}).squeeze(1)",
        f"({members} * {shared}[:, None].{writer.choice(['expand(-1, 3, -1)', 'repeat(1, 3, 1)'])}).flatten(0, 1)",
        f"({members} - {members}.mean(-2, keepdim=True)).flatten(0, 1)",
    ]
    return writer.choice(forms)


def within_rows(writer, a):
    """Each row is several vectors, as heads are, or channels with x, y and z last."""
    last = writer.choice([2, 3, 4])
    if a.dim or a.width % last or a.width == last:
        raise Refused
    u, v = (f"{each}.reshape({a.rows}, -1, {last})" for each in (a, writer.like(a.shape)))
    if writer.chance(0.3):
        u = f"torch.stack([{', '.join(str(writer.like(a.shape)) for _ in range(last - 1))}, {a}], -1)"
        v = f"{a}[..., None]"
    dim = writer.choice([1, 2, -1, -2])
    small = f"{writer.like((a.rows, last * last))}.reshape(-1, {last}, {last})"
    forms = [
        f"({u} * {v}).sum({dim}, keepdim=True)",
        f"({u} * {v}.norm(dim={dim}, keepdim=True))",
        f"({a}[:, :, None] * {writer.like((a.rows, last))}[:, None])",
        f"{u}.{writer.choice(['amax', 'amin'])}({dim})",
        f"{u}.relu().{writer.choice(['max', 'min'])}({dim})[0]",
        f"({u} * {u}.max({dim}, keepdim=True).indices)",
        f"(lambda x: x * (x == {writer.choice(['x.amax({}, True)', 'x.min({}, True)[0]']).format(dim)}))({u})",
        f"({u} / (1 + ({v} > 0.1).sum({dim}, keepdim=True)))",
        f"({u}.softmax({dim}) * {v})",
        f"({u}.roll({writer.choice([1, -2])}, {dim}) - {v}.flip({dim}))",
        f"torch.linalg.cross({u}, {v}.expand_as({u}))",
        f"({u} @ {small})",
        f"({small} @ {u}.mT)",
        f"({u}.mT @ {u})",
        f"torch.einsum('eij,ecj->eci', {small}, {u})",
        f"{writer.module(f'nn.LayerNorm({last})')}({u} + 3 * torch.arange({last}))",
        f"{writer.module(f'nn.Linear({a.width // last}, {writer.width})')}({u}.mT).mT",
        writer.choice(BINARY[:10]).format(a=f"{u}.mT", b=writer.choice([f"{v}.mT", f"{v}.mT.contiguous()"])),
    ]
    return f"{writer.choice([*UNARY, *['{a}'] * 20]).format(a=writer.choice(forms))}.flatten(1)"


def among_neighbours(writer, a):
    """Each point of a batch of clouds has three neighbours in its own cloud."""
    if not a.dim and a.rows % 2:
        raise Refused
    clouds = str(a) if a.dim else f"{a}.reshape(2, -1, {a.width})"
    batch, points = a.shape[:2] if a.dim else (2, a.rows // 2)
    near = f"{writer.index(points, batch * points * 3)}.long().view({batch}, -1, 3)"
    spread = f"{near}.flatten(1)[..., None].expand(-1, -1, {a.width})"
    picked = writer.choice(
        [
            f"{clouds}[torch.arange({batch}).view(-1, 1, 1), {near}]",
            f"{clouds}.gather(1, {spread}).unflatten(1, (-1, 3))",
        ]
    )
    centre = f"{clouds}[:, :, None]{writer.choice(['', '.expand(-1, -1, 3, -1)', '.repeat(1, 1, 3, 1)'])}"
    pairs = writer.choice(BINARY[:6]).format(a=picked, b=centre)
    if writer.chance(0.5):
        pairs = f"{writer.module(f'nn.Linear({a.width}, {writer.width})')}({pairs})"
    ends = [
        "sum(2)",
        "mean(-2)",
        "amax(2)",
        "max(2)[0]",
        "softmax(2).square().sum(2)",
        "sum((0, 2))",
        "mean(1)",
    ]
    return f"{writer.choice(UNARY).format(a=pairs)}.{writer.choice(ends)}"


def _norm(writer, width):
    options = [
        "LayerNorm({})",
        "LayerNorm({})",
        "BatchNorm1d({})",
        "BatchNorm1d({})",
        "BatchNorm1d({}).eval()",
    ]
    options += ["LayerNorm({}, elementwise_affine=False)", "BatchNorm1d({}, momentum=None, affine=False)"]
    return "nn." + writer.choice(options).format(width)


def normalise(writer, a):
    constructor = _norm(writer, a.width)
    if a.dim and "Batch" in constructor:
        return f"{writer.module(constructor)}({a}.mT).mT"
    return f"{writer.module(constructor)}({a})"


def _network(writer, a, width):
    hidden = writer.choice(WIDTHS)
    layers = [f"nn.Linear({a.width}, {hidden})"]
    layers += [_norm(writer, hidden)] * writer.chance(0.3)
    layers += [f"nn.{writer.choice(ACTIVATIONS)}"]
    layers += ["nn.Dropout(0.3)"] * writer.chance(0.4)
    layers += [f"nn.Linear({hidden}, {width})"]
    layers += [_norm(writer, width)] * writer.chance(0.4)
    return f"nn.Sequential({', '.join(layers)})"


def mlp(writer, a):
    width = writer.choice([a.width, writer.width])
    module = writer.module(_network(writer, a, width))
    return f"({a} + {module}({a}))" if width == a.width and writer.chance(0.5) else f"{module}({a})"


def convolve(writer, a):
    """A layer's output is deferred too, and its input may be."""
    if a.rows != writer.nodes:
        raise Refused
    count = writer.choice([writer.edges, writer.nodes // 2])  # with few edges, few rows need few others
    ends = ", ".join(f"{writer.index(a.rows, count)}.long()" for _ in range(2))
    if writer.chance(0.1):
        edges = f"torch.stack([{ends}]), {writer.like((count, 1))}.view(-1){writer.choice(['', '.detach()'])}"
        matrix = f"torch.sparse_coo_tensor({edges}, ({a.rows}, {a.rows}))"
        return writer.choice([f"torch.sparse.mm({matrix}, {a})", f"({matrix} @ {a})"])
    if writer.chance(0.2):
        edge_attr = writer.like((count, 3))
        layer = writer.module(f"Filtering({_network(writer, edge_attr, a.width)})")
        return f"{layer}({a}, torch.stack([{ends}]), {edge_attr}, {writer.chance(0.3)})"
    layers = [f"{kind}({a.width}, {writer.width})" for kind in ("GCNConv", "SAGEConv", "GATConv")] * 2
    layers += [f"GatedGraphConv({a.width}, 2)", f"Updating({_network(writer, a, writer.width)})"]
    layer = writer.module(writer.choice(layers))
    return f"{layer}({a}, torch.stack([{ends}]))"


def concatenate(writer, a):
    if writer.chance(0.15):
        return f"torch.cat([{a}, {writer.like(a.shape)}], -2)"
    parts = [a, *(writer.like(a.shape, any_width=True) for _ in range(writer.choice([1, 1, 2])))]
    writer.random.shuffle(parts)
    return f"torch.cat([{', '.join(map(str, parts))}], -1)"


def stacked(writer, a):
    """Unlike parts along the rows, which are then reduced, taken apart or scattered."""
    parts = [a, *(unary(writer, writer.like(a.shape)) for _ in range(writer.choice([1, 1, 2])))]
    writer.random.shuffle(parts)
    listed = f"[{', '.join(map(str, parts))}]"
    stack, joined = f"torch.stack({listed})", f"torch.cat({listed})"
    if writer.chance(0.3) and not a.dim:  # so that the program may write to it, or use it whole too
        joined = writer.define("v", joined)
        stack = f"{joined}.view({len(parts)}, {a.rows}, {a.width})"
    ends = [
        "sum(0)",
        "mean(dim=0)",
        "norm(dim=0)",
        "norm(1, 0)",
        "amax(0)",
        "sum(0, True)[0]",
        "select(0, 1).tanh()",
    ]
    if a.dim or writer.chance(0.5):
        return f"{stack}.{writer.choice(ends)}"
    rows = len(parts) * a.rows
    scaled = writer.choice([joined, f"({joined} * {writer.like((rows, 1))})", f"{joined}.tanh()"])
    how = writer.choice(["sum", "sum", "mean", "max"])
    return f"scatter({scaled}, {writer.index(writer.nodes, rows)}.long(), 0, {writer.nodes}, '{how}')"


def filled(writer, a):
    mask = writer.choice(["x < 0.1", _mask(writer, a.shape[0]), f"{writer.like(a.shape)} > 0"])
    return f"(lambda x: x.__setitem__({mask}, {writer.choice([0, -1.5])}) or x)({a} * 2)"


def binary(writer, a):
    shape = writer.choice([*[a.shape] * 4, (a.rows, 1), (1, a.width)])
    return writer.choice(BINARY).format(a=a, b=writer.like(shape))


def offsets(writer, a):
    """Two new tensors get the same gradient."""
    return f"({a} + {' + '.join(str(writer.table(a.rows, a.width)) for _ in range(2))})"


def unary(writer, a):
    return writer.choice(UNARY).format(a=a)


def over_features(writer, a):
    return writer.choice(OVER_FEATURES).format(a=a)


def view(writer, a):
    return writer.choice(VIEWS).format(a=a)


def any_computation(writer, a):
    anywhere = [
        *[unary, binary] * 3,
        *[linear, mlp] * 2,
        typed_linear,
        in_groups,
        within_rows,
        among_neighbours,
        normalise,
        concatenate,
        stacked,
        filled,
        over_features,
        view,
        look_up,
        offsets,
    ]
    if a.rows == writer.edges != writer.nodes:
        return writer.choice(anywhere + [reduce] * 7 + [writer.choice([masked, gather])])(writer, a)
    if writer.reads_in_part and a.rows == writer.nodes:
        return writer.choice(anywhere + [convolve] * 12 + [few_rows] * 8)(writer, a)
    on_nodes = [gather] * 6 + [both_ends] * 5 + [reduce, convolve] * 2 + [masked]
    return writer.choice(anywhere + on_nodes)(writer, a)


def loss(writer, a):
    forms = [
        f"({a} * ramp({a})).sum()",
        f"({a}.tanh() * ramp({a})).sum()",
        f"{a}.square().mean()",
        f"{a}.sum()",
        f"functional.huber_loss({a}, ramp({a}).to({a}.dtype))",
    ]
    if a.dim or writer.chance(0.5):
        return writer.choice(forms)
    labels = f"{writer.index(a.width, a.rows)}.long()"
    rows = writer.choice([_mask(writer, a.rows), writer.index(a.rows, 5), ":3"])
    options = writer.choice(["", "", ", reduction='sum'", ", ignore_index=0", ", label_smoothing=0.1"])
    return writer.choice(
        [
            *[f"functional.cross_entropy({a}[{rows}], {labels}[{rows}]{options})"] * 3,
            f"functional.nll_loss({a}.log_softmax(-1)[{rows}], {labels}[{rows}])",
            f"functional.binary_cross_entropy_with_logits({a}[:, 0], ({labels} % 2).to({a}.dtype))",
        ]
    )
