"""Match markers as people write them. `CD4` is never `CD45`."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from qpcells.core.errors import QpcellsError

_GREEK = str.maketrans({"\N{GREEK SMALL LETTER ALPHA}": "a", "δ": "d", "ε": "e", "β": "b"})
_SYNONYMS = (
    "cd3 cd3d cd3e cd3delta cd3epsilon",
    "cd8 cd8a cd8alpha",
    "panck pancytokeratin pankeratin pankrt keratinpan cytokeratinpan cytokeratin keratin ck "
    "ae1ae3",
    "sma asma alphasma acta2 smoothmuscleactin",
    "vimentin vim",
    "nakatpase nak sodiumpotassiumatpase atp1a1",
    "cga chga chromogranin chromogranina",
    "lysozyme lyz lyso",
    "muc2 mucin2",
    "ecadherin ecad cdh1",
    "ki67 mki67 mib1",
    "mpo myeloperoxidase",
    "cd31 pecam1",
    "cd56 ncam ncam1",
    "er era eralpha esr1 estrogenreceptor oestrogenreceptor",
    "pr pgr progesteronereceptor",
    "af autofluorescence sampleaf",
)
_FAMILY = {name: group.split()[0] for group in _SYNONYMS for name in group.split()}
_EXTRA = re.compile(
    r"(opal|alexa|fluor|alexafluor|af|a|atto|cy|cf|bv|efluor|dylight)\d*|fitc|tritc|pe|apc|anti"
    r"|(c|ch|r|cyc|cycle|round|channel)\d+|cycle|round|channel|0\d+|\d{3,}"
    r"|1\d\d[a-z]{2}|[a-z]{2}1\d\d(di)?"
)
"""Dyes, metals and cycles, which say how a marker was shown."""

_NUCLEAR = (
    r"dapi",
    r"hoechst",
    r"dna|ssdna|dsdna",
    r"hh3|histoneh3",
    r"draq5|syto|sytox|nuclei|nucleus|nuclear",
    "blue",
)


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).casefold().translate(_GREEK))


def key(name: str) -> str:
    """Drop case and punctuation, so that `Pan-CK` equals `PanCK`."""
    return "".join(words(name))


def family(name: str) -> str:
    """Return one spelling for all of a marker's synonyms."""
    return _FAMILY.get(key(name), key(name))


def _bare_keys(name: str) -> set[str]:
    """Return what may be left without dyes, cycles and remarks in brackets.

    >>> sorted(_bare_keys("CD3 (Opal 570)") & {"cd3", "cd"}), "ck" in _bare_keys("CK-7")
    (['cd3'], False)
    """
    keys = set()
    for text in (name, re.sub(r"[(\[].*?[)\]]", " ", name), *re.findall(r"[(\[](.*?)[)\]]", name)):
        parts = words(text)[:12]
        for first in range(len(parts)):
            for end in range(first + 1, len(parts) + 1):
                core, rest = "".join(parts[first:end]), parts[:first] + parts[end:]
                # After CD4 or DAPI a number counts cycles; after CK it names another marker.
                counted = core[-1].isdigit() or _nuclear_rank(core) is not None
                if all(_EXTRA.fullmatch(word) or (counted and word.isdigit()) for word in rest):
                    keys.add(re.sub(r"^(dapi|hoechst|dna)\d+$", r"\1", core))
    return keys


def _nuclear_rank(text: str) -> int | None:
    return next((n for n, form in enumerate(_NUCLEAR) if re.fullmatch(rf"({form})\d*", text)), None)


def find_marker(wanted: str, names: Sequence[str], what: str = "channel") -> int | None:
    """Return the position of the name that means `wanted`, or None. Refuse if several may."""
    tests: tuple[Callable[[str], bool], ...] = (
        lambda name: name.strip() == wanted.strip(),
        lambda name: key(name) == key(wanted),
        lambda name: key(wanted) in _bare_keys(name),
        lambda name: family(wanted) in map(family, _bare_keys(name)),
        lambda name: family(name) in map(family, _bare_keys(wanted)),
    )
    for test in tests if key(wanted) else ():
        found = [at for at, name in enumerate(names) if test(name)]
        if len(found) > 1:
            options = " or ".join(f"'{names[at]}'" for at in found)
            raise QpcellsError(
                f"'{wanted}' could be the {what} {options}. Write the name in full, or rename one."
            )
        if found:
            return found[0]
    return None


def require_channel(wanted: str, channels: Sequence[str]) -> int:
    if (found := find_marker(wanted, channels)) is None:
        raise QpcellsError(f"It has no channel '{wanted}'. Use one of: {', '.join(channels)}.")
    return found


def nuclear_channels(wanted: str | None, channels: Sequence[str]) -> list[int]:
    """Resolve a name or a sum such as `DAPI+Muc2`; with none, the first cycle's DNA stain."""
    if wanted:
        parts = [wanted] if wanted in channels else [p for p in wanted.split("+") if p.strip()]
        return list(
            dict.fromkeys(require_channel(part.strip(), channels) for part in parts or [wanted])
        )
    ranked = [
        (rank, at)
        for at, name in enumerate(channels)
        for rank in map(_nuclear_rank, _bare_keys(name))
        if rank is not None
    ]
    if not ranked and len(channels) > 1:
        raise QpcellsError(
            f"None of its channels is named as a nuclear stain: {', '.join(channels)}. Name them "
            "in QuPath, or pass --nuclear."
        )
    return [min(ranked, default=(0, 0))[1]]


def distinct(names: Sequence[str]) -> list[str]:
    """Number repeated names, so that each channel has measurements of its own."""
    return [
        f"{n} ({seen + 1})" if (seen := names[:at].count(n)) else n for at, n in enumerate(names)
    ]
