"""Statements on tensors of [batch, channels, points, neighbours], as point-cloud networks write them."""

from tests.fuzz.whole.computations import ACTIVATIONS

GROUPED = (
    *["{g}.permute(0, 3, 1, 2).contiguous()"] * 3,
    "{g}.permute(0, 3, 1, 2)",
    "{g}.permute(0, 3, 2, 1)",
    "{g}.tanh().permute(0, 3, 2, 1).contiguous()",
    "torch.cat([{g} - {g}[:, :, :1].detach(), {g}], 3).permute(0, 3, 1, 2).contiguous()",
    "({g} - {own}).permute(0, 3, 1, 2).contiguous()",
    "torch.cat([{own}, {g}], 3).permute(0, 3, 2, 1)",
    "{own}.sub_({g}).permute(0, 3, 1, 2)",
    "{g}.permute(0, 3, 1, 2).contiguous() * {own}.permute(0, 3, 1, 2).contiguous()",
    "{g}.permute(0, 1, 3, 2).flatten(0, 1)",
    "{g}.flatten(1, 2).transpose(1, 2)",
    "{g}.flatten(0, 1).transpose(1, 2).contiguous()",
)
SAME_RANK = (
    *("{v} * 2 + {v}", "{v} * {v}.sigmoid()", "1 - {v}", "{v}.clone()", "{v}.contiguous()", "{v}.detach()"),
    *("{v} - {v}.mean(-1, keepdim=True)", "{v} * {v}.amax(1, True)", "{v} + ramp({v})", "{v} * ({v} > 0)"),
    *(
        "{v} - {small}",
        "{small} * {v}",
        "({v} + 1).mul_({small})",
        "({v} + 1).add_({v})",
        "{v}.acos().nan_to_num()",
    ),
    *("{v}.softmax(-1)", "{v}.softmax(1)", "functional.softmax({v}, dim=2)", "functional.dropout({v}, 0.3)"),
    *("torch.cat([{v}, {v}.cos()], 1)", "torch.cat(({small}.expand_as({v}), {v}), dim=1)"),
    *(
        "torch.cat([{v}, ramp({v}).to({v}.dtype)], 1)",
        "torch.cat([{v}, {v}], -1)",
        "{v}[:, 1:]",
        "{v}[..., :2]",
    ),
    *("{v}.transpose(-1, -2)", "{v}.transpose(1, -1).contiguous().tanh().transpose(1, -1).contiguous()"),
    *("{v}.contiguous(memory_format=torch.channels_last)", "{v}.view({v}.shape).tanh()", "{v}.flatten(2)"),
    *("{v}.flatten(2).unsqueeze(-1)", "{v}.flatten(2).tanh_().view({v}.shape)", "{v}.unflatten(-1, (2, -1))"),
    *("Reversed.apply({v})", "Tripled.apply({v} + 1)", "functional.group_norm({v}, 1)"),
)
REDUCTIONS = (
    *["{v}.max(dim=-1)[0]", "torch.max({v}, 2)[0]"] * 2,
    *("{v}.min(-1, keepdim=True).values", "{v}.amax(-1)", "{v}.sum(-1)", "{v}.mean(dim=[2], keepdim=True)"),
    *("{v}.sum(1)", "{v}.max(1).values", "{v}.sum((2, -1))", "{v}.mean(0)", "{v}.view(len({v}), -1)"),
    *("functional.max_pool2d({v}, kernel_size=[1, {v}.size(3)])", "functional.max_pool1d({v}, {v}.size(2))"),
    *("functional.adaptive_max_pool1d({v}, 1)", "functional.max_pool2d({v}, 2)", "{v}.movedim(1, -1)"),
)


def _define(writer, text):
    name = writer.define("v", text)
    writer.emit(f"see([step for size, step in zip({name}.shape, {name}.stride()) if size > 1])")
    return name


def group(writer):
    """Gathers the neighbours of each point of a batch. Returns the result's name.

    It has at least two neighbours and channels. With one, torch's own batch norm can give a false gradient.
    """
    shape = (writer.choice([1, 2, 4]), writer.choice([3, 4, 8]), writer.choice([2, 4, 4, 6]))
    table = writer.table(writer.nodes, max(writer.width, 2))
    centres = writer.define(
        "x", f"tensor({next(writer.serial)}, *{shape[:2]}, 1, {table.width}).requires_grad_()"
    )
    own = f"{centres}.repeat(1, 1, {shape[2]}, 1)"
    rows = f"{table}[index({next(writer.serial)} + 100 * step, {writer.nodes}, *{shape})]"
    return _define(writer, writer.choice(GROUPED).format(g=rows, own=own))


def layer(writer, name):
    shape = writer.names[name].shape
    kind = f"{len(shape) - 2}d"
    options = writer.choice([*[""] * 4, ", bias=False", ", stride=2", ", padding=1", ", groups=2"])
    convolution = f"nn.Conv{kind}({shape[1]}, {writer.choice([1, 2, 4, 4, 12, 20])}, 1{options})"
    modules = [
        *[convolution] * 4,
        f"{convolution}.to(memory_format=torch.channels_last)",
        *[f"nn.BatchNorm{kind}({shape[1]})"] * 3,
        f"nn.BatchNorm{kind}({shape[1]}).eval()",
        f"nn.BatchNorm{kind}({shape[1]}, affine=False, momentum=None)",
        *(f"nn.{writer.choice(ACTIVATIONS)}" for _ in range(3)),
        "nn.LeakyReLU(0.2, inplace=True)",
    ]
    if writer.chance(0.6):
        return _define(writer, f"{writer.module(writer.choice(modules))}({name})")
    small = [writer.choice([1, size]) for size in shape[:-1]] + [1]
    other = writer.define(
        "x", f"tensor({next(writer.serial)}, *{small}).requires_grad_({writer.chance(0.7)})"
    )
    return _define(writer, writer.choice(SAME_RANK).format(v=name, small=other))


def pool(writer, name):
    """Ends with a matrix, on which any other statement can build."""
    pooled = _define(writer, writer.choice(REDUCTIONS).format(v=name))
    writer.define("v", f"{pooled}.flatten(0, -2)")
