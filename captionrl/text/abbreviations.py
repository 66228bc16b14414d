"""The words after which the official tokeniser keeps a full stop, found by trying words on it.

Case does not matter unless a list says so.
"""

# These keep their stop even before one more letter: "etc.a" is "etc." and "a".
CLOSING = """
    al ala apr ariz assn aug bancorp bhd bldg blvd bros calif co colo conn corp cos ct dak dec ed.d esq est etc ext feb
    fla fri ga inc ind intl jan jr jul jun kan kans ky ltd mar md mich minn mo mon mont neb nev nov oct okla penn ph.d
    plc rd rt sep sept seq sq sr sys tel tenn thu thurs tue tues univ va vt wed wis wisc wyo
"""
CLOSING_IF_CAPITALISED = "ark az del ill la mass miss ore pa tex wash"
CLOSING_UNLESS_ALL_CAPITALS = "ppte pptes ppty pptys pte ptes pty ptys"

LEADING = """
    a.k.a adj adm adv alex assoc asst atty attys ave brig capt cf cie cmdr col comdr cpl dept det dr drs elec ens ft gen
    gov govs hon insp invt jos lieut lt maj messrs mlle mme mr mrs ms msgr mt natl pfc ph pres prof profs pvt rep reps
    rev sen sens sfc sgt spc st ste supt supts treas vs wm
"""
LEADING_UNLESS_ALL_CAPITALS = "mfg mtg"

BEFORE_A_NUMBER = "art ca fig figs no nos op pp prop"

ALL = frozenset(
    word
    for words in (
        CLOSING,
        CLOSING_IF_CAPITALISED,
        CLOSING_UNLESS_ALL_CAPITALS,
        LEADING,
        LEADING_UNLESS_ALL_CAPITALS,
        BEFORE_A_NUMBER,
    )
    for word in words.split()
)

# One of these, capitalised, after a single letter and a stop shows that the stop ended a sentence.
SENTENCE_OPENERS = """
    a about according additionally after an as at but earlier he her here however if in it last many more mr. ms. now
    once one other our she since so some such that the their then there these they this we what when while yet you
"""
