"""Puts a program together: a training step that runs up to three times, and then a look at all that is left."""

import contextlib
import functools

from tests.fuzz.whole import computations, point_clouds
from tests.fuzz.whole.disturbances import any_disturbance, write_operand
from tests.fuzz.whole.prelude import Run
from tests.fuzz.whole.writer import ENDING, NAME, SETUP, Program, Refused, Writer

CONTEXTS = ("torch.no_grad()", "torch.no_grad()", "torch.inference_mode()", "saving_copies()")
OPTIMISERS = (
    *("SGD({}, lr=0.01)", "SGD({}, lr=0.01, momentum=0.9, foreach=True)", "Adam({}, lr=0.01, eps=1e-3)"),
    *(
        "Adam({}, lr=0.01)",
        "Adam({}, lr=0.01, weight_decay=0.1, amsgrad=True)",
        "AdamW({}, lr=0.01, eps=1e-3, fused=True)",
    ),
)
POINT_CLOUDS_EVERY = 8  # seeds
MAX_EXPRESSION_LENGTH = 100  # beyond which it is not built on


def _attempt(action, writer):
    """Tries a few times, since stock refuses some of what is drawn."""
    for _ in range(3):
        with contextlib.suppress(Refused):
            return action(writer)


def _assign(writer, name, text, context=None):
    contexts = [context] * bool(context) + ["torch.autocast('cpu')"] * (
        writer.autocasts and writer.chance(0.9)
    )
    writer.emit(f"with {', '.join(contexts)}:\n    {name} = {text}" if contexts else f"{name} = {text}")


def _compute(writer):
    first = term = writer.latest()
    for _ in range(writer.choice([1, 1, 2, 3])):
        if len(term.text) < MAX_EXPRESSION_LENGTH:
            term = writer.term(computations.any_computation(writer, term))
    text = term.text
    if writer.chance(0.08):
        names = ", ".join(dict.fromkeys(NAME.findall(text)))
        text = f"checkpoint(lambda {names}: {text}, {names}, use_reentrant={writer.chance(0.3)})"
    elif writer.chance(0.04):
        text = f"in_threads(lambda: {text})[0]"
    # A value whose name is reused may never have to exist.
    name = first.text if first.text.startswith("v") and writer.chance(0.5) else f"v{next(writer.serial)}"
    _assign(writer, name, text, writer.choice(CONTEXTS) if writer.chance(0.05) else None)


def _parameters(writer, names):
    """A list of the named tensors that are learned, and of every module's parameters."""
    tensors = [name for name in names if writer.names[name].requires_grad]
    return f"[{', '.join([*tensors, *(f'*{name}.parameters()' for name in writer.all('m'))])}]"


def _define_loss(writer):
    term = writer.latest()
    if not writer.names[term.text].requires_grad:
        term = writer.term(writer.pick("v", lambda value: value.requires_grad))
    _assign(writer, "loss", computations.loss(writer, term))


def _backward(writer):
    # Whether a checkpoint runs again for the gradient of its own result depends on what its last op saves.
    letters = "x" if writer.has_checkpoint else "xv"
    wanted = writer.pick(letters, lambda value: value.requires_grad) if writer.chance(0.5) else None
    inputs = wanted or _parameters(writer, writer.all(writer.choice(["x", letters])))
    forms = [
        *["loss.backward()"] * 5,
        "loss.backward(retain_graph=True)",
        "loss.backward(retain_graph=True)",
        "in_threads(loss.backward)",
        f"loss.backward(inputs={inputs}, retain_graph=True)",
        f"see(torch.autograd.grad(loss, {inputs}, retain_graph=True, allow_unused=True))",
    ]
    writer.emit(writer.choice(forms))


def _add_forces(writer):
    """Makes the loss depend on a gradient, so that backward takes second derivatives."""
    name = writer.pick("xv", lambda value: value.requires_grad)
    force = writer.define("v", f"torch.autograd.grad(loss, {name}, create_graph=True)[0]")
    writer.emit(f"loss = loss + ({force}.tanh() * ramp({force})).sum()")


def _scale_gradients(writer):
    """In place, as clipping does. It shows any two that share their memory."""
    writer.emit(
        f"[each.grad.mul_(0.5) for each in {_parameters(writer, writer.all('x'))} if each.grad is not None]"
    )


def _optimise(writer):
    kind = writer.choice(OPTIMISERS)
    lasting = {text.split(" = ")[0] for section, text in writer.statements if section == SETUP}
    tensors = [name for name in writer.all("x") if name in lasting]
    if "fused" in kind:  # whose kernel writes past the end of an expanded tensor
        tensors = [name for name in tensors if writer.names[name].is_contiguous()]
    writer.emit(f"optimiser = torch.optim.{kind.format(_parameters(writer, tensors))}", SETUP)
    if writer.chance(0.5):
        writer.emit("see([each.grad for each in optimiser.param_groups[0]['params']])")
    writer.emit("optimiser.step()")
    if writer.chance(0.7):
        writer.emit(f"optimiser.zero_grad(set_to_none={writer.chance(0.7)})")


def _log_loss(writer):
    forms = ["see(loss.item())", "see(loss)", "kept.append(loss)", "kept.append(loss.detach())"]
    writer.emit(writer.choice(forms))


def _train(writer, disturbance_rate):
    _attempt(_define_loss, writer)
    if "loss" not in writer.names:
        return
    if writer.chance(0.25):
        _attempt(_add_forces, writer)
    while writer.chance(disturbance_rate / 2):
        _attempt(any_disturbance, writer)
    _attempt(_backward, writer)
    while "retain_graph" in writer.statements[-1][1] and writer.chance(0.7):
        if writer.chance(0.5):
            _attempt(_define_loss, writer)
        _attempt(_backward, writer)
    if writer.chance(0.5):
        _attempt(_scale_gradients, writer)
    if writer.chance(0.5):
        _attempt(_optimise, writer)
    _attempt(_log_loss, writer)


def _look(writer):
    """Some results are never read. The rest are read in any order, and maybe once the patch has ended."""
    looks = ["kept", "torch.get_rng_state(), random.getrandbits(30)", *writer.all("ia")]
    looks += [f"{name}, {name}.grad" for name in writer.all("x")]
    for name in writer.all("v"):
        looks += [name] * writer.chance(0.7)
        looks += [f"{name}.grad"] * (writer.names[name].retains_grad or writer.chance(0.2))
    for name in writer.all("m"):
        looks.append(f"[(each, each.grad) for each in {name}.state_dict(keep_vars=True).values()]")
    writer.random.shuffle(looks)
    if writer.chance(0.1):
        writer.statements.append((ENDING, "edgefuse.unpatch()"))
    for text in looks:
        with contextlib.suppress(Refused):
            writer.emit(f"see({text})", ENDING)


def _disturb(writer, rate):
    if writer.chance(rate):
        _attempt(write_operand, writer)
    while writer.chance(rate):
        _attempt(any_disturbance, writer)


def _on_point_clouds(writer, disturbance_rate):
    name = _attempt(point_clouds.group, writer)
    for _ in range(writer.random.randint(1, 6)):
        if name in writer.names:
            name = _attempt(functools.partial(point_clouds.layer, name=name), writer) or name
            _disturb(writer, disturbance_rate / 2)
    if name in writer.names:
        _attempt(functools.partial(point_clouds.pool, name=name), writer)


def generate(seed):
    writer = Writer(seed)
    writer.emit("kept = []", SETUP)
    writer.table(writer.nodes, writer.width, writer.choice([None] * 5 + [2]))
    disturbance_rate = writer.choice([0, 0.2, 0.4, 0.4, 0.6])
    if seed % POINT_CLOUDS_EVERY == 0:
        _on_point_clouds(writer, disturbance_rate)
    else:
        for _ in range(writer.random.randint(2, 7)):
            _attempt(_compute, writer)
            _disturb(writer, disturbance_rate)
    if writer.chance(0.85):
        _train(writer, disturbance_rate)
    _look(writer)
    statements = tuple(writer.statements)
    program = Program(statements, writer.choice([1, 2, 3, 3]), writer.dtype)
    try:
        exec(program.source(), Run(program.dtype).names())
    except Exception:  # a later step may meet other shapes, or the hooks of an earlier one
        return Program(statements, 1, writer.dtype)
    return program
