"""A repository's revisions for `investigate`, each in a temporary clone, since `git worktree` would write to it."""

import compileall
import os
import shutil
from pathlib import Path

from edgefuse.core import subprocesses
from edgefuse.regress.environment import RegressError, Tree


def _git(folder: Path, *arguments: str) -> str:
    # A hook or an alias sets these, and they would make a clone's checkout change the user's repository.
    local = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")
    variables = {name: value for name, value in os.environ.items() if name not in local}
    command = ["git", "-c", f"core.hooksPath={os.devnull}", "-C", str(folder), *arguments]
    try:
        done = subprocesses.run(command, variables)
    except OSError as error:
        raise RegressError(f"cannot run git: {error.strerror}") from None
    if done.returncode:
        raise RegressError(f"git {arguments[0]} failed in {folder}: {done.stderr.strip()}")
    return done.stdout.strip()


class Repository:
    def __init__(self, inside: Path, scratch: Path) -> None:
        self._root = Path(_git(inside, "rev-parse", "--show-toplevel")).resolve()
        self._scratch = scratch

    def commit(self, revision: str) -> str:
        try:
            return _git(self._root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except RegressError:
            raise RegressError(f"{self._root} has no revision {revision!r}") from None

    def tree(self, commit: str) -> Tree:
        folder = self._scratch / commit
        if not folder.exists():
            _git(self._root, "clone", "--quiet", "--shared", "--no-checkout", ".", str(folder))
            _git(folder, "checkout", "--quiet", "--detach", commit)
            shutil.rmtree(folder / ".git", ignore_errors=True)
            compileall.compile_dir(folder, quiet=2)  # or every sample would compile the sources again
        return Tree(self._root, folder, commit)

    def commits_between(self, before: str, after: str) -> list[str]:
        """The commits from one back to where they part and on to the other, by first parents."""

        def only_in(commit: str, other: str) -> list[str]:
            own = _git(self._root, "rev-list", "--first-parent", f"{other}..{commit}").split()
            return own + self._parent(own[-1]) if own else [commit]

        return list(dict.fromkeys([*only_in(before, after), *reversed(only_in(after, before))]))

    def _parent(self, commit: str) -> list[str]:
        return _git(self._root, "rev-list", "-1", "--parents", commit).split()[1:2]

    def describe_step(self, before: str, after: str) -> str:
        if self._parent(after) == [before]:
            return f"commit {self.title(after)}"
        if self._parent(before) == [after]:
            return f"the lack of commit {self.title(before)}"
        return f"what differs from {self.title(before)} to {self.title(after)}"

    def is_changed(self) -> bool:
        return bool(_git(self._root, "--no-optional-locks", "status", "--porcelain", "--untracked-files=no"))

    def title(self, commit: str) -> str:
        return _git(self._root, "log", "-1", "--no-show-signature", "--format=%h (%s)", commit)

    def files(self, before: str, after: str) -> list[str]:
        return _git(self._root, "diff", "--name-only", before, after).splitlines()
