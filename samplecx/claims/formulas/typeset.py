"""Typesetting of a formula as Unicode text, LaTeX or MathML, preserving the order of its operands."""

import ast
import html
import re
from collections.abc import Callable
from dataclasses import dataclass

from samplecx.claims.formulas.parser import LAMBDA, FormulaParser
from samplecx.report.latex import format_latex_name

_SYMBOLS = {"eps": "ε", "delta": "δ", "sigma": "σ", "beta": "β", "gamma": "γ", "pi": "π", "zeta": "ζ", "tau": "τ"}
_SYMBOLS |= {"theta": "θ", "xi": "ξ", "ell": "ℓ", "step": "λ", LAMBDA: "λ"}
_SYMBOLS |= {"Lbar": "L̄", "ftheta": "fθ", "Rtheta": "Rθ", "dTheta": "dΘ"}
_OPERATORS = {ast.Add: "+", ast.Sub: "−", ast.USub: "−", ast.UAdd: "+", ast.Lt: "<", ast.LtE: "≤", ast.Gt: ">"}
_OPERATORS |= {ast.GtE: "≥", ast.Eq: "=", ast.NotEq: "≠"}
_BRACKETS = {"abs": "||", "ceil": "⌈⌉", "floor": "⌊⌋"}
_LATEX_NAMES = {"eps": r"\varepsilon", "step": r"\lambda", LAMBDA: r"\lambda", "Lbar": r"\bar{L}"}
_LATEX_NAMES |= {"ftheta": r"{f_\theta}", "Rtheta": r"{R_\theta}", "dTheta": r"{d_\Theta}"}
_LATEX_OPERATORS = {"−": "-", "≤": r"\le", "≥": r"\ge", "≠": r"\ne", "∧": r"\wedge", "·": r"\cdot", "": r"\,"}
_LATEX_BRACKETS = str.maketrans({"⌈": r"\lceil ", "⌉": r"\rceil ", "⌊": r"\lfloor ", "⌋": r"\rfloor "})
_SUPERSCRIPTS = str.maketrans("0123456789−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻")
_SUM, _PRODUCT, _POWER, _ATOM = range(4)  # precedences


@dataclass(frozen=True, kw_only=True)
class _Dialect:
    """The formatters and templates of one output format. The defaults produce Unicode text on one line."""

    format_name: Callable[[str], str] = lambda name: _SYMBOLS.get(name, name)
    format_operator: Callable[[str], str] = lambda symbol: {"": " ", ",": ", "}.get(symbol, f" {symbol} ")
    format_brackets: Callable[[str, str], str] = lambda inner, ends: f"{ends[0]}{inner}{ends[1]}"
    number: str = "{}"
    group: str = "{}"
    root: str = "√({})"
    subscript: str = "{}_{}"
    power: str = ""
    fraction: str = ""


_DIALECTS = {
    "text": _Dialect(),
    "latex": _Dialect(
        format_name=lambda x: _LATEX_NAMES.get(x, f"\\{x}") + " " if x in _SYMBOLS else format_latex_name(x),
        format_operator=lambda symbol: f" {_LATEX_OPERATORS.get(symbol, symbol)} ",
        format_brackets=lambda inner, ends: rf"\left{ends[0]}{inner}\right{ends[1]}".translate(_LATEX_BRACKETS),
        root=r"\sqrt{{{}}}",
        subscript="{}_{{{}}}",
        power="{{{}}}^{{{}}}",
        fraction=r"\frac{{{}}}{{{}}}",
    ),
    "mathml": _Dialect(
        format_name=lambda name: f"<mi>{html.escape(_SYMBOLS.get(name, name))}</mi>",
        format_operator=lambda x: f"<mo>{html.escape(x)}</mo>" if x else '<mspace width="0.2em"></mspace>',
        format_brackets=lambda inner, ends: f"<mrow><mo>{ends[0]}</mo>{inner}<mo>{ends[1]}</mo></mrow>",
        number="<mn>{}</mn>",
        group="<mrow>{}</mrow>",
        root="<msqrt>{}</msqrt>",
        subscript="<msub>{}{}</msub>",
        power="<msup>{}{}</msup>",
        fraction="<mfrac>{}{}</mfrac>",
    ),
}


def typeset_formula(text: str, dialect_name: str) -> str:
    """Typeset the valid formula or hypothesis `text` in `dialect_name`, which is "text", "latex" or "mathml"."""
    parser = FormulaParser(text)
    dialect = _DIALECTS[dialect_name]
    # The parser transliterates some Greek letters, also inside a longer name such as Δε.
    words = (word for word in re.findall(r"\w+", text) if word.isidentifier() and not word.isascii())
    written_names = {ast.unparse(FormulaParser(word).tree): word for word in words}

    def format_node(node: ast.expr, min_precedence: int = _SUM) -> str:
        precedence, markup = format_operation(node)
        return dialect.format_brackets(markup, "()") if precedence < min_precedence else dialect.group.format(markup)

    def format_infix(left: ast.expr, symbol: str, right: ast.expr, precedence: int, right_precedence: int) -> str:
        return format_node(left, precedence) + dialect.format_operator(symbol) + format_node(right, right_precedence)

    def format_operation(node: ast.expr) -> tuple[int, str]:
        match node:
            case ast.Name(id=name):
                name = written_names.get(name, name)
                base, _, index = name.partition("_")
                if index and (len(base) == 1 or base in _SYMBOLS):
                    return _ATOM, dialect.subscript.format(dialect.format_name(base), dialect.format_name(index))
                return _ATOM, dialect.format_name(name)
            case ast.UnaryOp(op=op, operand=operand):
                return _SUM, dialect.format_operator(_OPERATORS[type(op)]).strip() + format_node(operand, _PRODUCT)
            case ast.BinOp(left=left, op=ast.Pow(), right=right):
                base, exponent = format_node(left, _ATOM), format_node(right)
                if dialect.power:
                    return _POWER, dialect.power.format(base, exponent)
                exponent = exponent.translate(_SUPERSCRIPTS)
                return _POWER, base + (f"^{format_node(right, _ATOM)}" if exponent.strip("⁰¹²³⁴⁵⁶⁷⁸⁹⁻") else exponent)
            case ast.BinOp(left=left, op=ast.Div(), right=right) if dialect.fraction:
                return _POWER, dialect.fraction.format(format_node(left), format_node(right))
            case ast.BinOp(left=left, op=ast.Div(), right=right):
                return _PRODUCT, format_infix(left, "/", right, _PRODUCT, _POWER)
            case ast.BinOp(left=left, op=ast.Mult(), right=right):
                needs_dot = parser.get_source(right)[0] in "0123456789." or not dialect.fraction
                return _PRODUCT, format_infix(left, "·" if needs_dot else "", right, _PRODUCT, _PRODUCT)
            case ast.BinOp(left=left, op=op, right=right):
                return _SUM, format_infix(left, _OPERATORS[type(op)], right, _SUM, _PRODUCT)
            case ast.Call(func=ast.Name(id=name), args=args):
                inner = dialect.format_operator(",").join(map(format_node, args))
                bracketed = dialect.format_brackets(inner, _BRACKETS.get(name, "()"))
                if name == "sqrt" and "<mfrac>" in inner:  # without a mathematical font, a root sign does not stretch
                    return _POWER, dialect.power.format(bracketed, dialect.number.format("1/2"))
                if name == "sqrt":
                    return _ATOM, dialect.root.format(inner)
                return _ATOM, bracketed if name in _BRACKETS else dialect.format_name(name) + bracketed
            case ast.Compare(left=left, ops=ops, comparators=operands):
                links = zip((dialect.format_operator(_OPERATORS[type(op)]) for op in ops), operands, strict=True)
                return _SUM, format_node(left) + "".join(symbol + format_node(x) for symbol, x in links)
            case ast.BoolOp(values=values):
                return _SUM, dialect.format_operator("∧").join(map(format_node, values))
        return _ATOM, dialect.number.format(html.escape(parser.get_source(node).replace("_", "")))

    return format_node(parser.tree).strip()
