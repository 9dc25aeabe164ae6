"""The layouts of the stress test. A layout says which options a problem has. Any problem may have offsets.

| Layout | Has |
|---|---|
| plain | nothing more |
| baseline | a baseline, as the later ones do unless they say otherwise |
| penalised | at least one of an l1 penalty, an l2 penalty and bounds |
| many cells | perhaps an l2 penalty. It is meant to be `spread_out` |
| ridge, l1 | that penalty alone. The solver is given no other keyword, so it compiles a program of its own |
| wide | six times as many columns as cells. The added ones have an l1 or an l2 penalty, and any may have bounds |
| wide ridge | the same, with an l2 penalty alone |
| loss offsets | a constant in each cell's loss, as all the later ones have |
| groups | cells in groups, as in all the later ones, and no baseline |
| groups, baseline | a baseline too |
| groups, penalised | what "penalised" has; and likewise for "groups, many cells" and "groups, wide" |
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
        has_baseline, has_loss_offsets, has_groups: whether the nominal has each of those.
        is_spread: whether each problem is spread over many cells.
    """

    keywords: tuple[str, ...] = ()
    is_wide: bool = False
    thinning: int = 1
    for_all_families: bool = True
    has_baseline: bool = True
    has_loss_offsets: bool = False
    has_groups: bool = False
    is_spread: bool = False


_GROUPED = Layout(thinning=2, for_all_families=False, has_loss_offsets=True, has_groups=True)
# A layout's place in this table is part of its seed. The thinnings are arbitrary.
LAYOUTS = {
    "plain": Layout(has_baseline=False),
    "baseline": Layout(),
    "penalised": Layout(keywords=_ALL_KEYWORDS),
    "many cells": Layout(keywords=_ALL_KEYWORDS, thinning=6, is_spread=True),
    "ridge": Layout(keywords=("l2",), thinning=2, for_all_families=False),
    "l1": Layout(keywords=("l1",), thinning=2, for_all_families=False),
    "wide": Layout(keywords=_ALL_KEYWORDS, is_wide=True, thinning=12, for_all_families=False),
    "wide ridge": Layout(keywords=("l2",), is_wide=True, thinning=12, for_all_families=False),
    "loss offsets": _GROUPED._replace(has_groups=False),
    "groups": _GROUPED._replace(has_baseline=False, for_all_families=True),
    "groups, baseline": _GROUPED,
    "groups, penalised": _GROUPED._replace(keywords=_ALL_KEYWORDS),
    "groups, many cells": _GROUPED._replace(keywords=_ALL_KEYWORDS, thinning=12, is_spread=True),
    "groups, wide": _GROUPED._replace(keywords=_ALL_KEYWORDS, thinning=12, is_wide=True),
}
