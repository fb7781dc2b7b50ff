"""What a program does between its computations, and a deferred value has to survive. Each function adds statements."""

from tests.fuzz.whole.writer import NAME, SETUP, STEP

WRITES = (
    *("{t}.mul_(-0.5)", "{t}.add_(1)", "{t}.relu_()", "{t}.zero_()", "{t}.copy_(ramp({t}))", "{t}[:] *= 2"),
    *("{t}[1:3] = 0.5", "{t}[..., 0].neg_()", "{t}.view(-1)[::2].add_(1)", "{t}.unsqueeze(0).mul_(2)"),
    *("{t}[torch.tensor([0, -1])] += 1", "torch.neg({t}, out={t})", "torch._foreach_mul_([{t}], 2)"),
    "functional.dropout({t}, 0.5, inplace=True)",
)
OTHER_WRITES = (
    *("{t}.detach().numpy()[:] *= -1", "np.asarray({t}.detach())[0] += 1", "{t}.data = {t}.data * 2"),
    *("at_pointer({t}).add_(3)", "{t}.untyped_storage().fill_(0)", "np.from_dlpack({t}.detach())[-1] = 2"),
    "in_threads(lambda: {t}.data.mul_(2))",
)
INDEX_WRITES = (
    *("{i}.copy_({i}.flip(-1))", "{i}.zero_()", "{i}.data.copy_({i}.roll(1))", "{i}[:2] = 0"),
    *("{i}.numpy()[:] = np.roll({i}.numpy(), 1)", "{i}.numpy()[..., -1] = 0", "{i}.data = {i}.flip(-1)"),
)
READS = (
    *("see({t})", "see({t}.sum().item())", "see(np.array({t}.tolist()))", "see({t}.detach().numpy())"),
    *(
        "see({t}[0])",
        "see({t}[..., -1, 0])",
        "see(float({t}.detach().max()))",
        "see(bool({t}.isnan().any()))",
    ),
    *("repr({t})", "see(repr({t}.detach())[:7])", "format({t}.sum(), '.3f')", "see(at_pointer({t}))"),
    *("see({t}.shape, {t}.is_leaf, {t}.is_contiguous(), {t}.is_inference())", "see(list({t}[:2]))"),
    *("see({t}.data_ptr() == {t}.detach().data_ptr())", "see(in_threads(lambda: {t} + 1, 2))"),
    *("see(b'edgefuse' in pickle.dumps({t}.detach()))", "see(pickle.loads(pickle.dumps({t})))"),
    *("with torch.no_grad():\n    see({t} * 2)", "with torch.inference_mode():\n    see({t}.clone())"),
)
COPIES = (
    *(
        "pickle.loads(pickle.dumps({t}))",
        "copy.deepcopy({t}.detach())",
        "copy.deepcopy({t})",
        "copy.copy({t})",
    ),
    *(
        "{t}.detach()",
        "{t}.detach().requires_grad_()",
        "nn.Parameter({t}.detach())",
        "{t}[1:]",
        "{t}[..., :2]",
    ),
    "torch.from_numpy({t}.detach().numpy())",
)
TENSOR_HOOKS = (
    *("{t}.retain_grad()", "{t}.retain_grad()", "{t}.register_hook(lambda gradient: see(gradient))"),
    "{t}.register_hook(lambda gradient: None if gradient is None else gradient * 2)",
    "{t}.register_hook(lambda gradient: gradient + 1).remove()",
    "{t}.register_post_accumulate_grad_hook(lambda leaf: see(leaf.grad))",
    "{t}.requires_grad_(not {t}.requires_grad)",
)
MODULE_HOOKS = (
    "register_forward_hook(lambda module, inputs, out: see(out))",
    "register_forward_hook(lambda module, inputs, out: kept.append(out))",
    "register_forward_hook(lambda module, inputs, out: out * torch.rand(()))",
    "register_forward_pre_hook(lambda module, inputs: see(inputs))",
    "register_full_backward_hook(lambda module, inputs, outputs: see(inputs, outputs))",
)
DRAWS = (
    *("see(torch.rand(3))", "torch.randn(5)", "see(torch.randperm(7))", "torch.manual_seed(step)"),
    *("see(torch.get_rng_state())", "see(random.getrandbits(30))", "functional.dropout({t}, 0.4)"),
    "state = torch.get_rng_state()\nsee({t})\ntorch.set_rng_state(state)",
    "with torch.random.fork_rng():\n    see(functional.dropout({t}, 0.4))",
)
MISTAKES = (
    *(
        "{t}[{i} + len({t})]",
        "{t}[{i} - 2 * len({t})]",
        "{t}.index_select(0, {i} - len({t}))",
        "{t}[{i}.float()]",
    ),
    *("functional.embedding({i} + 1, {t})", "functional.embedding(-1 - {i}, {t})"),
    *("{t}[torch.ones(len({t}) + 1, dtype=torch.bool)]", "{t}[{i}] + {t}.new_ones(1001, 1, 77)"),
    *("{t}.new_zeros({t}.shape).index_add_(0, {i} + 1, {t}[{i}])", "{t}.index_add(0, {i} - 1, {t}[{i}])"),
    *("{t}.index_add(0, {i}[1:], {t}[{i}])", "{t}.index_add(0, {i}, {t}[{i}].half())"),
    *("scatter({t}[{i}], {i}, 0, 2)", "scatter({t}[{i}], {i} - 1, 0, len({t}), 'max')"),
    *("functional.linear({t}[{i}], {t}.new_ones(3, 1001))", "{t}[{i}].view(1001, -1)", "{t}[{i}].numpy()"),
    "functional.cross_entropy({t}[{i}], torch.full({i}.shape, 1001))",
    *("functional.dropout({t}[{i}], 1.5)", "functional.batch_norm({t}[{i}[:1]], None, None, training=True)"),
    "kept.append(functional.dropout({t}[{i}], 0.2)), 1 / 0",
)


def _write(writer, target):
    if writer.chance(0.3):
        writer.emit(writer.choice(OTHER_WRITES).format(t=target))
        return
    form = writer.choice(WRITES)
    match writer.choice(["seen", "no_grad", ".data", ".detach()"]):
        case "seen" if target.startswith("v"):
            writer.emit(form.format(t=target))
        case "seen" | "no_grad":
            writer.emit(f"with torch.no_grad():\n    {form.format(t=target)}")
        case alias:
            writer.emit(form.format(t=target + alias))


def _submodule(writer, name=None):
    name = name or writer.pick("m")
    is_sequence = hasattr(writer.names[name], "__len__")
    return f"{name}[{writer.random.randrange(len(writer.names[name]))}]" if is_sequence else name


def _overwrite(writer, name):
    if name[0] in "xi" and f"a{name[1:]}" in writer.names and writer.chance(0.6):
        name = f"a{name[1:]}"
    match name[0]:
        case "a":  # rolling keeps an index within its bounds
            writer.emit(f"{name}[:] = np.roll({name}, 1)")
        case "i" if writer.chance(0.15):  # out of range, but only while a value is read
            writer.emit(f"{name}.numpy()[:] += 10**6\nsee({writer.pick('v')})\n{name}.numpy()[:] -= 10**6")
        case "i":
            writer.emit(writer.choice(INDEX_WRITES).format(i=name))
        case "m":
            module = _submodule(writer, name)
            fields = list(eval(module, writer.names).state_dict()) or ["weight"]
            _write(writer, f"{module}.{writer.choice(fields)}")
        case _:
            _write(writer, name)


def write(writer):
    """Writes to an input, a result, an index, a weight or a NumPy alias."""
    _overwrite(writer, writer.pick(writer.choice("xvvima")))


def write_operand(writer):
    """Writes to something that the last statement read, before anything has read that statement's result."""
    operands = NAME.findall(writer.statements[-1][1].partition(" = ")[2])
    if operands:
        _overwrite(writer, writer.choice(operands))


def write_nan(writer):
    writer.emit(f"{writer.pick('xv')}.data[..., -1, 0] = torch.nan")


def accumulate(writer):
    """Scatters into a tensor that has a name, and maybe views and readers."""
    out = writer.term(writer.pick("v"))
    rows = writer.index(out.rows, writer.edges)
    messages = writer.like((*out.shape[:-2], writer.edges, out.width))
    forms = [
        f"{out}.index_add_({out.dim}, {rows}, {messages})",
        f"{out}.scatter_add_({out.dim}, {rows}.view(-1, 1).expand_as({messages}), {messages})",
        f"{out}.index_add_({out.dim}, {rows}, {out}[..., {rows}.flip(0), :])",
        f"{out}.index_put_(({rows},), {messages}, accumulate=True)",
        f"{out} += {writer.like(out.shape)}",
    ]
    writer.emit(writer.choice(forms))


def read(writer):
    writer.emit(writer.choice(READS).format(t=writer.pick("v")))


def alias(writer):
    name = writer.pick("xv")
    if writer.chance(0.25):
        writer.define("a", f"{name}.detach().numpy()")
    else:
        writer.define("v", writer.choice(COPIES).format(t=name))


def hook(writer):
    if writer.chance(0.6):
        # Torch itself may crash on a hook for a view that was written to, or that retains its gradient.
        name = writer.pick(
            "xv",
            lambda value: (
                value.requires_grad and not (value._is_view() and (value._version or value.retains_grad))
            ),
        )
        writer.emit(writer.choice(TENSOR_HOOKS).format(t=name))
    else:
        writer.emit(
            f"{_submodule(writer)}.{writer.choice(MODULE_HOOKS)}",
            writer.choice([SETUP, SETUP, SETUP if writer.has_checkpoint else STEP]),
        )


def change_module(writer):
    name = writer.pick("m")
    forms = [
        "{m}.train(not {m}.training)",
        "see(list(copy.deepcopy({m}).state_dict().values()))",
        "see(list(pickle.loads(pickle.dumps({m})).buffers()))",
        "{m}.load_state_dict({{key: value * 2 for key, value in {m}.state_dict().items()}})",
    ]
    if not writer.has_checkpoint:
        forms.append("{m}.requires_grad_(step == 1)")
    writer.emit(writer.choice(forms).format(m=name))


def draw(writer):
    writer.emit(writer.choice(DRAWS).format(t=writer.pick("xv")))


def make_mistake(writer):
    """The error has to come from this statement, and not when its result is read, which it never is."""
    name = writer.pick("xv")
    rows = writer.index(len(writer.names[name]), writer.edges)
    writer.emit(f"with raises():\n    {writer.choice(MISTAKES).format(t=name, i=rows)}")


def keep(writer):
    writer.emit(f"kept.append({writer.pick('v')})")


def forget(writer):
    writer.emit(f"del {writer.pick('v')}")


def any_disturbance(writer):
    frequent = [write, write, read, hook, make_mistake] * 2
    others = [accumulate, alias, change_module, draw, keep, forget]
    writer.choice([write_nan] if writer.chance(0.01) else frequent + others)(writer)
