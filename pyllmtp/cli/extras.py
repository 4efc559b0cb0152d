"""Commands that need more than the base install."""

from importlib.util import find_spec

from pyllmtp.errors import PyllmtpError


def needs_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise PyllmtpError(f"This needs {missing[0]}. Run `pip install 'pyllmtp[{extra}]'`.")
