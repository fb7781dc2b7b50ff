"""Classifies the names in a header (source, target, weight, time, id), for `columns.py` and `table.py`."""

import re

_ROLES = {
    "source": re.compile(
        r"(source|src|from|start|origin|head|row|subject)(node|vertex|entity)?(id)?|(node|id|vertex)(id)?[1a](id)?"
    ),
    "target": re.compile(
        r"(target|tgt|dst|dest|destination|to|end|tail|col|object)(node|vertex|entity)?(id)?"
        r"|(node|id|vertex)(id)?[2b](id)?"
    ),
    "weight": re.compile(r"(edge)?(weights?|w|value|sign|rating)"),
}
# These give a role from inside a longer name, such as from_user.
_DIRECTIONS = {
    "source": {"source", "src", "from", "origin"},
    "target": {"target", "tgt", "dst", "dest", "destination", "to"},
}
_TIME = re.compile(r"time|timestamp|ts|unixts|datetime|date|year|month|day")
_PREDICATE = re.compile(r"relation|relationship|rel|predicate|etype")
_RELATION = re.compile(rf"{_PREDICATE.pattern}|type|label|class|category")
_ID = re.compile(r"ids?|idx|index|key|no|nr|code|name")
_NO_KIND = re.compile(rf"{_ID.pattern}|.|\d+|num|number|node|vertex")
# A column with such a name holds the same kind of node as the other end does, as in user_id,friend_id.
_PEER = re.compile(
    r"(friend|follow(er|ee|ed|ing)?|neighbou?r|parent|child|manager|partner|peer|contact|other|sender|receiver"
    r"|recipient|calle[re]|cit(ing|ed)|trust(or|er|ee)|rate[re]|winner|loser|coauthor|ego|alter|left|right"
    r"|first|second|predecessor|successor)s?"
)


def _words(name: str) -> list[str]:
    """userId, user_id and "User ID" all give user and id."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+", name)]


def with_role(names: list[str], role: str) -> list[int]:
    """The columns that are named as the "source", the "target" or the "weight"."""
    return [at for at, name in enumerate(names) if _ROLES[role].fullmatch("".join(_words(name)))]


def named_ends(names: list[str]) -> tuple[int, int] | None:
    """The columns of the source and the target, if the names give both."""
    sources, targets = (with_role(names, role) for role in _DIRECTIONS)
    if not (sources and targets):
        sources, targets = (
            [at for at, name in enumerate(names) if words & set(_words(name)) and not is_time(name)]
            for words in _DIRECTIONS.values()
        )
        if len(sources) != 1 or len(targets) != 1 or sources == targets:
            return None
    return sources[0], targets[0]


def is_time(name: str) -> bool:
    words = _words(name)
    return any(map(_TIME.fullmatch, words)) or words[1:] == ["at"]


def is_predicate(name: str) -> bool:
    """Whether it names the middle column of a (subject, predicate, object) triple."""
    return any(map(_PREDICATE.fullmatch, _words(name)))


def is_relation(name: str) -> bool:
    """Whether it names an edge's type. Unlike a predicate, a class or a label may also be a node."""
    return any(map(_RELATION.fullmatch, _words(name)))


def is_id(name: str) -> bool:
    return any(map(_ID.fullmatch, _words(name)[-1:]))


def is_index(name: str) -> bool:
    """Whether it names a column of row labels, as pandas and R save them, or as pandas saves them a second time."""
    return bool(re.fullmatch(r"|Unnamed: \d+(\.\d+)?", name))


def is_placeholder(name: str) -> bool:
    """Whether it is what pandas, R, Excel or Spark calls a column that has no name."""
    return bool(re.fullmatch(r"(V|X|Column ?|column_|_c)?\d+", name))


def are_of_one_kind(first: str, second: str) -> bool:
    """Whether two columns surely hold ids of the same set of nodes: gene1 and gene2, u and v, or user and friend."""
    if all(with_role([first, second], role) for role in _DIRECTIONS):
        return True
    directions = {"start", "end"}.union(*_DIRECTIONS.values())
    kinds = [
        {word for word in _words(name) if not _NO_KIND.fullmatch(word)} - directions
        for name in (first, second)
    ]
    return kinds[0] == kinds[1] or any(map(_PEER.fullmatch, kinds[0] | kinds[1]))
