"""What counts as one token for the Penn Treebank tokeniser that pycocoevalcap runs.

Patterns see text in which one stand-in replaces every non-ASCII letter, mark or digit (see `lexer.py`).
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from captionrl.text import abbreviations

LETTER_STAND_IN, MARK_STAND_IN, DIGIT_STAND_IN = "é", "\u0301", "\u0660"
NO_BREAK_SPACE = "\xa0"
SPLIT_WORDS = frozenset(["cannot", "gimme", "gonna", "gotta", "lemme", "wanna"])  # split after the third letter
BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_RESPELT_SIGNS = {
    **BRACKETS,
    **dict.fromkeys("\x80¤₠€", "$"),
    **{"¢": "cents", "£": "#", "¼": "1/4", "½": "1/2", "¾": "3/4", "⅓": "1/3", "⅔": "2/3"},
}


class Rule(NamedTuple):
    """If the pattern has a group, the group is the token and the rest is a lookahead. `spell` normalises the token."""

    pattern: re.Pattern[str]
    spell: Callable[[str], str]


def _rule(pattern: str, spell: Callable[[str], str] = str) -> Rule:
    return Rule(re.compile(pattern, re.ASCII), spell)


def _any_case(words: str) -> str:
    return f"(?i:{'|'.join(map(re.escape, sorted(words.split(), key=len, reverse=True)))})"


def _capitalised(words: str) -> str:
    return f"(?=[A-Z]){_any_case(words)}"


def _not_all_capitals(words: str) -> str:
    return f"(?![A-Z]+\\.){_any_case(words)}"


def _respell(characters: dict[str, str]) -> Callable[[str], str]:
    table = str.maketrans(characters)
    return lambda token: token.translate(table)


_QUOTES = {
    **dict.fromkeys("\x91‘‛‹", "`"),
    **dict.fromkeys("\x92’›", "'"),
    **dict.fromkeys("\x93“«", "``"),
    **dict.fromkeys('\x94”»"', "''"),
}
_curly_quotes = _respell(_QUOTES)
_without_soft_hyphens = _respell({"\xad": ""})
_as_one_token = _respell({" ": NO_BREAK_SPACE, "(": "-lrb-", ")": "-rrb-"})


def _plain_quotes(token: str) -> str:
    return _curly_quotes(token.replace("&apos;", "'").replace("&quot;", '"'))


def _plain_ampersands(token: str) -> str:
    return re.sub("(?i)&amp;", "&", token)


_SPACE = "[ \t\n\xa0\u2000-\u200a\u3000]"
_LETTER = "[A-Za-zé]"
_DIGIT = "[0-9\u0660]"
_ALPHANUMERIC = "[A-Za-zé0-9\u0660]"
_WORD_START = "(?:[A-Za-zé\u0301\xad]|&[aeiouAEIOU](?i:acute|grave|uml);)"
_WORD_PART = f"{_WORD_START}(?:{_WORD_START}|{_DIGIT})*"
_WORD = f"{_WORD_PART}(?:[.!?]{_WORD_PART})*"

_APOSTROPHE = "(?:['\x92’]|(?i:&apos;))"
_LOOSE_APOSTROPHE = "(?:['\x92’`\x91‘‛]|(?i:&apos;))"
_CLITIC = f"{_APOSTROPHE}(?i:[msd]|re|ve|ll)"
_NOT = f"[nN]{_LOOSE_APOSTROPHE}[tT]"
_ELISION = f"(?:[dDoOlL]{_LOOSE_APOSTROPHE}{_ALPHANUMERIC})?"
_COMPOUND = f"{_ELISION}{_ALPHANUMERIC}+(?:[-_\u058a\u2010\u2011]{_ELISION}{_ALPHANUMERIC}+)*"
_INITIALS = r"[A-Za-z](?:\.[A-Za-z])"
_HYPHENATED = rf"[A-Za-z0-9][A-Za-z0-9.,\xad]*(?:-(?:{_INITIALS}+\.|[A-Za-z0-9\xad]+))+"
_JOINED_CAPITALS = "[A-Z]+(?:(?:(?i:&amp;)|[+&])[A-Z]+)+"
_SLASHED_PART = "[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}"
_BEFORE_PAUSE = "[,;:、]"

_TAG_NAME = "[A-Za-z][A-Za-z0-9_:.-]*"
_TAG_ATTRIBUTE = f""" +{_TAG_NAME}(?: *= *(?:'[^'\n]*'|"[^"\n]*"))?"""
_TAG = f"<(?:[!?][A-Za-z-][^>\n]*|{_TAG_NAME}(?:{_TAG_ATTRIBUTE})* */?|/{_TAG_NAME}) *>"
_URL_PATH = '[^ \t\n"<>|()]+[^ \t\n"<>|.!?(){},-]'
_EMAIL_PART = '[^ \t\n"<>|(){}.\xa0]+'

_CLOSING_ABBREVIATION = "|".join(
    [
        _any_case(abbreviations.CLOSING),
        _capitalised(abbreviations.CLOSING_IF_CAPITALISED),
        _not_all_capitals(abbreviations.CLOSING_UNLESS_ALL_CAPITALS),
    ]
)
_LEADING_ABBREVIATION = "|".join(
    [_any_case(abbreviations.LEADING), _not_all_capitals(abbreviations.LEADING_UNLESS_ALL_CAPITALS), f"{_INITIALS}*"]
)
_NUMBER_ABBREVIATION = _any_case(abbreviations.BEFORE_A_NUMBER)
_FILE_TYPES = _any_case("""
    3gp avi bat bmp bz2 c cgi class cpp dll doc docx exe gif gz h htm html jar java jpeg jpg mov mp3 pdf php pl png ppt
    ps py sql tar txt wav x xml zip
""")
_SIGNS = (
    "[$%&*+/<=>\\\\^|~\x80\xa1-\xa9\xac\xae-\xb4\xb6-\xb9\xbc-\xbf×÷\u037e\u0387\u0589\u05be\u05c0\u05c3\u05c6\u05f3\u05f4"
    "\u0600-\u0603\u0606-\u060c\u0614\u061b\u061e\u061f\u066a\u066d\u06d4\u0700-\u070d\u07f6-\u07f8\u0964\u0965\u0e3f"
    "\u0e4f\u1fbd\u2016\u2017\u2020-\u2023\u2030-\u2038\u203b\u203e-\u2042\u2044\u20a0\u20a4\u20ac\u2100-\u214f"
    "\u2153-\u215e\u2190-\u2bff\u3001\u3002\u3012\u30fb\uff01-\uff65\uffe0\uffe1\uffe5\uffe6()\\[\\]{}.,;:]"
)

# The longest match wins, including its lookahead. In a tie, the earlier rule wins.
RULES = (
    _rule(r"(?i:c\+\+|[cf]#)"),
    # Contractions
    _rule(f"(?={_any_case(' '.join(SPLIT_WORDS))})(...)(?i:not|..)"),
    _rule("(?i:('t)(?:is|was))"),
    _rule(_TAG, _as_one_token),
    _rule("&(?i:md|mdash|ndash);|[\x96\x97–—―]", lambda _: "--"),
    _rule("(?i:&amp;)", _plain_ampersands),
    _rule("&(?i:ht|tl|ur|lr|qc|ql|qr|odq|cdq|#[0-9]+);"),
    _rule(f"({_WORD}){_CLITIC}", _without_soft_hyphens),
    _rule(f"([A-Za-z\xad]*[A-MO-Za-mo-z]\xad*){_NOT}", _without_soft_hyphens),
    _rule(_WORD, _without_soft_hyphens),
    # Words that keep their apostrophe
    _rule(f"{_APOSTROPHE}(?i:n{_APOSTROPHE}?|em|[2-9]0s|till?|cause)"),
    _rule(f"(?i:dunkin|somethin|ol|[ldj]){_APOSTROPHE}"),
    _rule(f"[A-HJ-XZn]{_LOOSE_APOSTROPHE}{_LETTER}{{2,}}"),
    _rule(f"{_LETTER}+[aeiouyAEIOUY]{_LOOSE_APOSTROPHE}[aeiouA-Z]{_LETTER}*"),
    _rule(_any_case("cont'd. cont'd nor'easter c'mon e'er s'mores ev'ry li'l nat'l")),
    _rule(f"[oO]{_LOOSE_APOSTROPHE}[oO]"),
    _rule(f"([yY]{_APOSTROPHE}){_LETTER}"),
    # Addresses
    _rule(f"(?i:https?)://{_URL_PATH}"),
    _rule(f'(?i:www)\\.(?:[^ \t\n"<>|.!?(){{}},]+\\.)+[A-Za-z]{{2,4}}(?:/{_URL_PATH})?'),
    _rule(f"(?:[^ \t\n\"`'<>|.!?(){{}}$,-_]+\\.)+(?i:com|net|org|edu)(?:/{_URL_PATH})?"),
    _rule(f'(?:<|(?i:&lt;))?[A-Za-z0-9][^ \t\n"<>|(){{}}\xa0]*@(?:{_EMAIL_PART}\\.)*{_EMAIL_PART}>?'),
    _rule(f"@[A-Za-z_][A-Za-z_0-9]*|#{_WORD_START}+"),
    _rule(f"({_CLITIC}|{_NOT})[^A-Za-z]", _plain_quotes),
    # Numbers
    _rule(f"{_DIGIT}{{1,2}}[-/]{_DIGIT}{{1,2}}[-/]{_DIGIT}{{2,4}}"),
    _rule(f"[-+]?(?:{_DIGIT}*(?:[.:,\xad\u066b\u066c]{_DIGIT}+)+|{_DIGIT}+)", _without_soft_hyphens),
    _rule("[⁺⁻₊₋]?(?:[⁰¹²³⁴-⁹]+|[₀-₉]+)|[⁺-⁾₊-₎]"),
    _rule(f"(?:{_DIGIT}{{1,4}}[- \xa0])?{_DIGIT}{{1,4}}(?:\\\\?/|⁄){_DIGIT}{{1,4}}", _as_one_token),
    _rule(
        f"(?i:-[lr][rcs]b-|c\\.d\\.s|pro-|anti-|s&(?:amp;)?(?:p-500|ls)|cap{_APOSTROPHE}n|c{_APOSTROPHE}est)",
        _plain_ampersands,
    ),
    _rule(f"{_SLASHED_PART}(?:\\\\?/{_SLASHED_PART}){{1,2}}"),
    _rule(r"[A-Z]*\$"),
    # Full stops that stay
    _rule(f"([A-Za-z])\\.{_SPACE}+(?:{_capitalised(abbreviations.SENTENCE_OPENERS)}|{_TAG}){_SPACE}"),
    _rule(f"((?:{_CLOSING_ABBREVIATION})\\.)(?s:.){{0,2}}"),
    _rule(f"(?:{_LEADING_ABBREVIATION})\\."),
    _rule(f"({_NUMBER_ABBREVIATION}\\.){_SPACE}?{_DIGIT}"),
    _rule(f"({_APOSTROPHE}[0-9]{{2}}){_SPACE}"),
    _rule(f"((?:{_WORD_START}|{_DIGIT})+(?:\\.(?:{_WORD_START}|{_DIGIT})+)*\\.{_FILE_TYPES})(?:{_SPACE}|[.?!,])"),
    _rule(f"({_WORD}\\.){_BEFORE_PAUSE}", _without_soft_hyphens),
    _rule(
        r"(?:\([0-9]{2,3}\)[ \xa0]?|\+{0,2}(?:[0-9]{2,4}[- \xa0])?[0-9]{2,4}[- \xa0])[0-9]{3,4}[- \xa0]?[0-9]{3,5}"
        r"|(?:\+{0,2}[0-9]{2,4}\.)?[0-9]{2,4}\.[0-9]{3,4}\.[0-9]{3,5}",
        _as_one_token,
    ),  # a telephone number
    # Punctuation and faces
    _rule('"|(?i:&quot;)', _plain_quotes),
    _rule("(?i:&lt;)", lambda _: "<"),
    _rule("(?i:&gt;)", lambda _: ">"),
    _rule(r"([<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]])[^A-Za-z0-9]", _as_one_token),
    _rule(r"[-^x=~<>']_[-^x=~<>']|\([-^x=~<>'][_.]?[-^x=~<>']\)|\([\^x=~<>']-[\^x=~<>'`]\)", _as_one_token),
    _rule("-+", lambda dashes: "--" if len(dashes) in (3, 4) else dashes),
    _rule("\\.{3,5}|(?:\\.[ \xa0]){2,4}\\.|…", lambda _: "..."),
    _rule(r"@+|#+|_+|\*+|(?:\\\*){1,3}|[?!]+|<<|>>"),
    # Compounds
    _rule(f"({_HYPHENATED}\\.){_BEFORE_PAUSE}", _without_soft_hyphens),
    _rule(_HYPHENATED, _without_soft_hyphens),
    _rule(f"({_COMPOUND}\\.){_BEFORE_PAUSE}"),
    _rule(_COMPOUND),
    _rule(f"({_JOINED_CAPITALS}\\.){_BEFORE_PAUSE}", _plain_ampersands),
    _rule(_JOINED_CAPITALS, _plain_ampersands),
    _rule("(')[A-Za-z][^ \t\n\xa0]"),  # an opening quote
    _rule(_CLITIC, _plain_quotes),
    _rule(_NOT, _plain_quotes),
    _rule("''?|(?i:&apos;)|[`\x91-\x94‘-‟‹›«»]{1,2}", _plain_quotes),
    _rule(_SIGNS, _respell(_RESPELT_SIGNS)),
    _rule("(?i:&nbsp;)", lambda _: ""),
)

# Some rules above match across a space. Whenever one does, the text on one side of that space matches this pattern.
LOOKS_PAST_SPACE = re.compile(
    r"<"  # a tag
    r"|\d\)?$"  # a fraction or telephone number
    rf"|(?:^|[^A-Za-z])(?:[A-Za-z]|{_NUMBER_ABBREVIATION})\.$"  # an initial or "No. 5"
    r"|['’]..?.?\.$"  # the same after a clitic
    r"|^\.\d"  # perhaps the end of a spaced ellipsis
)
