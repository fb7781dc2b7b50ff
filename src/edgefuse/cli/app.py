"""The command line. It imports torch only once a command needs it."""

import typer

from edgefuse import __version__
from edgefuse.cli import demo, health, info, partition, probe, profile, regress, run, tune
from edgefuse.cli.script import ScriptRun

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(demo.demo)
app.command()(probe.probe)
app.command(context_settings={"allow_interspersed_args": False})(profile.profile)
app.command()(tune.tune)
app.command()(partition.partition)
app.add_typer(health.app, name="health")
app.add_typer(regress.app, name="regress")
app.command()(info.info)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"edgefuse {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    """Make PyTorch Geometric programs faster, on kernels generated and tuned for your graph and machine."""


def main() -> None:
    try:
        app(prog_name="edgefuse")
    except ScriptRun as launch:
        script = launch
    else:
        return
    # Outside typer, which would turn the script's Ctrl-C, EOFError and broken pipes into its own exits.
    script.start()
