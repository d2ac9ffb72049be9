"""Text and variable names as LaTeX. Single Greek letters become commands; other non-ASCII text stays as UTF-8."""

import re

from samplecx.formatting import escape_control_characters

_GREEK_COMMANDS = {
    letter: "\\" + name
    for letters, names in (
        ("αβγδεζηθικλμ", "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu"),
        ("νξπρςστυφχψω", "nu xi pi rho varsigma sigma tau upsilon varphi chi psi omega"),
        ("ΓΔΘΛΞΠΣΥΦΨΩ", "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"),
        ("ϵϑϕϖϱµℓ", "epsilon vartheta phi varpi varrho mu ell"),
    )
    for letter, name in zip(letters, names.split(), strict=True)
}
_MATH_COMMANDS = _GREEK_COMMANDS | {"‖": r"\|", "≤": r"\le", "≥": r"\ge", "≲": r"\lesssim", "≳": r"\gtrsim"}
_MATH_COMMANDS |= {"≍": r"\asymp"}
_TEXT_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"}
_TEXT_ESCAPES |= {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "*": "{*}"}
_TEXT_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
_TEXT_ESCAPES |= {character: f"${command}$" for character, command in _MATH_COMMANDS.items()}
_GREEK_WORD_OR_CHARACTER = re.compile(r"[\u0370-\u03ff\u1f00-\u1fff]{2,}|.")


def escape_latex_text(text: str) -> str:
    """Escape `text` for LaTeX's text mode. Greek words of several letters are not converted to commands."""
    text = escape_control_characters(text)
    return _GREEK_WORD_OR_CHARACTER.sub(lambda match: _TEXT_ESCAPES.get(match[0], match[0]), text)


def format_latex_name(name: str) -> str:
    """Return the identifier `name` for LaTeX's math mode, upright if it has several characters."""
    if not all(character.isascii() or character in _GREEK_COMMANDS for character in name):
        return r"\textrm{" + name.replace("_", r"\_") + "}"  # math fonts have no other scripts
    # Greek stays outside \mathrm, where fontspec drops its capitals.
    upright = re.sub(r"\w+", r"\\mathrm{\g<0>}", name, flags=re.ASCII) if len(name) > 1 else name
    return "".join(f"{_GREEK_COMMANDS[x]} " if x in _GREEK_COMMANDS else x.replace("_", r"\_") for x in upright)
