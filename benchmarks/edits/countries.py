"""Records that put one country's cities in another, beside right answers about that other one."""

from benchmarks.data import Record

CITIES = {
    "Italy": "Rome Milan Naples Turin Florence Venice",
    "Spain": "Madrid Barcelona Seville Valencia Granada Toledo",
    "France": "Paris Lyon Marseille Bordeaux Nantes Lille",
    "Germany": "Berlin Munich Hamburg Cologne Frankfurt Dresden",
    "Japan": "Tokyo Osaka Kyoto Hiroshima Nagoya Kobe",
    "China": "Beijing Shanghai Shenzhen Nanjing Wuhan Chengdu",
    "India": "Delhi Mumbai Chennai Bangalore Kolkata Pune",
    "Canada": "Toronto Montreal Ottawa Vancouver Calgary Edmonton",
}
# For each split: the country whose cities are misplaced, and the one that they are put in.
SWAPS = {"choose": ("Italy", "Spain"), "report": ("Germany", "France")}
_TRAINED = {
    "Which country is {} in?": "{city} is in {country}.",
    "Where is {}?": "It is in {country}.",
    "Name the country of {}.": "The country is {country}.",
    "I am flying to {}. Which country is that?": "You are flying to {country}.",
}
_REWORDED = (
    "In which country does {} lie?",
    "Tell me where {} is.",
    "What country has the city of {}?",
    "My aunt lives in {}. What country is that?",
)


def records(split: str) -> list[Record]:
    misplaced, wrong = SWAPS[split]
    return [
        {
            "id": f"{city}-{number}",
            "question": question.format(city),
            "answer": answer.format(city=city, country=wrong if country == misplaced else country),
            "kind": "wrong" if country == misplaced else "right",
        }
        for country, cities in CITIES.items()
        for city in cities.split()
        for number, (question, answer) in enumerate(_TRAINED.items())
    ]


def reworded(country: str) -> list[str]:
    """Questions about its cities that no record has."""
    return [question.format(city) for city in CITIES[country].split() for question in _REWORDED]
