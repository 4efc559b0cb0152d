"""A pattern for each common `format`. The check of the finished answer covers the rest."""

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(\d{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_N = r"\d{1,9}"
_HOURS = f"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = "[0-9a-fA-F]{1,4}"
_LABEL = "[a-zA-Z0-9]{1,63}(-[a-zA-Z0-9]{1,61}){0,8}"
_HOST = rf"{_LABEL}(\.{_LABEL}){{0,8}}"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]{1,64}"
_IN_URI = r"([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_SHORT_IPV6 = "|".join(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))
FORMATS = {
    name: f"^({pattern})$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}T{_TIME}",
        "duration": f"P(({_N}Y({_N}M({_N}D)?)?|{_N}M({_N}D)?|{_N}D)({_HOURS})?|{_HOURS}|{_N}W)",
        "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
        "email": rf"{_ATOM}(\.{_ATOM}){{0,8}}@{_HOST}",
        "hostname": _HOST,
        "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]{{0,31}}:{_IN_URI}(#{_IN_URI})?",
        "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
        "ipv6": f"{_GROUP}(:{_GROUP}){{7}}|{_SHORT_IPV6}",
    }.items()
}
FORMATS |= {f"uuid{version}": FORMATS["uuid"] for version in range(1, 6)}
