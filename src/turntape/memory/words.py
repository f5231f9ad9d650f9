"""The word lists of the fact patterns, each as a regular expression that matches one word."""


def _build_alternation(words: str) -> str:
    """Return a pattern that matches any of `words`. An underscore joins the words of a phrase."""
    return rf"(?:{'|'.join(word.replace('_', ' ') for word in words.split())})\b"


DISCOURSE_PREFIX = _build_alternation("""
    hi_there hello_there hey_there hi hello hey good_morning good_afternoon good_evening yes yeah yep no nope
    oh well so okay ok and but also actually sorry sure right thanks thank_you please just_so_you_know
    by_the_way for_the_record for_next_time you_know anyway these_days nowadays now oops wait alright great
""")
DISCOURSE_SUFFIX = _build_alternation("""
    now these_days nowadays currently at_the_moment right_now actually by_the_way though too as_well anymore
    any_more please thanks thank_you a_lot very_much so_much here again instead originally unfortunately
    obviously sadly you_know
""")
CLAUSE_OPENER = _build_alternation("i my we you can could what how do is it it's that's please call")
# After one of these, the rest of a sentence is hypothetical or reported speech.
NON_FACTUAL_MARKER = _build_alternation("""
    if unless whether suppose supposing imagine pretend assume assuming wish hope maybe perhaps say says said
    saying told tells thinks thought claims asked repeat translate hypothetically dream dreamt story
    character game joke
""")
RETRACTION = _build_alternation("kidding joking not_really yeah_right never_mind scratch_that")
FUNCTION_WORD = _build_alternation("""
    i me my you your he him his she her we us it its it's they them their this that these those what which
    who how when where why whatever something anything nothing everything someone somewhere nowhere not no
    and or but so to in on at of for with from as by about if is was the a an too very also just still there
    here
""")
NOT_A_NAME = _build_alternation("""
    sorry fine good great ok okay ready back done sure tired busy later tomorrow tonight today soon now crazy
    maybe wrong spelled spelt hard difficult long unusual different missing misspelled important irrelevant
    none private secret actually really pretty kind listed written pronounced already probably anytime asap
    hungry thirsty happy sad angry glad bored confused lost late early sick ill cold hot new free home afraid
    excited exhausted sleepy curious interested retired married single vegan vegetarian diabetic pregnant
    alone alright well serious stuck monday tuesday wednesday thursday friday saturday sunday
""")
# These are capitalized like names, so "I'm Greek" looks like "I'm Greg".
DEMONYM = _build_alternation(r"""
    christian muslim jewish hindu buddhist catholic protestant sikh mormon orthodox black white latin[oa]
    hispanic native arab french dutch greek thai swiss czech slovak welsh german afghan cuban chilean korean
    mexican moroccan american african european kenyan libyan ugandan rwandan angolan zimbabwean guatemalan
    venezuelan nicaraguan uruguayan paraguayan jamaican dominican puerto sri costa singaporean moldovan
    texan filipin[oa] cypriot icelandic kiwi aussie iraqi israeli pakistani bangladeshi saudi somali nepali
    bengali punjabi gujarati marathi tamil telugu kashmiri sindhi omani qatari bahraini azeri uzbek kazakh
    tajik basque catalan maori yoruba igbo zulu hmong navajo cherokee inuit flemish cornish cantonese
    kuwaiti emirati yemeni british irish scottish english spanish polish swedish danish finnish turkish
    kurdish chinese japanese portuguese vietnamese lebanese taiwanese sudanese senegalese maltese burmese
    canadian italian indian australian austrian russian asian brazilian nigerian ukrainian romanian
    hungarian bulgarian serbian croatian bosnian slovenian albanian norwegian belgian estonian latvian
    lithuanian belarusian georgian armenian iranian persian syrian jordanian palestinian egyptian algerian
    tunisian ethiopian ghanaian tanzanian zambian indonesian malaysian cambodian mongolian colombian
    peruvian bolivian ecuadorian argentinian haitian
""")
VAGUE_NOUN = _build_alternation("""
    home night nights weekends times least most last fear hope denial peace moment present past future world
    constant hours money fun free living myself pace speed idea sound way answer question option one voice
    joke suggestion plan first second mornings chaos bubble fantasy hard fast best needed much more
""")
OCCUPATION = _build_alternation("""
    nurse doctor teacher engineer developer programmer lawyer accountant student chef cook designer manager
    driver writer artist musician scientist dentist pharmacist electrician plumber carpenter mechanic pilot
    farmer architect analyst consultant researcher professor therapist journalist photographer firefighter
    officer paramedic librarian vet veterinarian surgeon barista translator midwife florist baker waiter
    waitress cashier receptionist hairdresser builder
""")
FAMILY_MEMBER = _build_alternation("""
    wife husband partner son daughter mother mom mum father dad sister brother girlfriend boyfriend dog cat
""")
PERSONAL_ATTRIBUTE = _build_alternation("""
    birthday anniversary email_address email phone_number number address postcode zip_code time_zone pronouns
""")
