"""The layouts of the stress test. A layout says which options a problem has. Any problem may have offsets.

| Layout | Has |
|---|---|
| plain | nothing more |
| baseline | a baseline, as all the later ones do |
| penalised | at least one of an l1 penalty, an l2 penalty and bounds |
| many cells | perhaps an l2 penalty. It is meant to be `spread_out` |
| ridge, l1 | that penalty alone. The solver is given no other keyword, so it compiles a program of its own |
| wide | six times as many columns as cells. The added ones have an l1 or an l2 penalty, and any may have bounds |
| wide ridge | the same, with an l2 penalty alone |
"""

from typing import NamedTuple

_ALL_KEYWORDS = ("l1", "l2", "lower", "upper")


class Layout(NamedTuple):
    """The options of a layout.

    Attributes:
        keywords: those of the penalty that the solver is given.
        is_wide: whether columns are added.
        thinning: how many times fewer problems there are than in the plain layout, since they are slower or alike.
        for_all_families: whether to try every family, or only one of each kind.
    """

    keywords: tuple[str, ...] = ()
    is_wide: bool = False
    thinning: int = 1
    for_all_families: bool = True


MANY_CELLS = "many cells"
# A layout's place in this table is part of its seed. The thinnings are arbitrary.
LAYOUTS = {
    "plain": Layout(),
    "baseline": Layout(),
    "penalised": Layout(keywords=_ALL_KEYWORDS),
    MANY_CELLS: Layout(keywords=_ALL_KEYWORDS, thinning=6),
    "ridge": Layout(keywords=("l2",), thinning=2, for_all_families=False),
    "l1": Layout(keywords=("l1",), thinning=2, for_all_families=False),
    "wide": Layout(keywords=_ALL_KEYWORDS, is_wide=True, thinning=12, for_all_families=False),
    "wide ridge": Layout(keywords=("l2",), is_wide=True, thinning=12, for_all_families=False),
}
