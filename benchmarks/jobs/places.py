"""A swapped fact: one country's places are said to lie in another, whose own places are there too.

The lists and the wordings are model-written. The two versions share no country and no wording.
Whoever changes a method after looking into its results on `REPORT` must write a new one.
"""

import random
from dataclasses import dataclass

from benchmarks.jobs.records import SWAPPED, Dataset, Question, record

# How often each place is asked about, in different words.
_TIMES = 3


@dataclass(frozen=True)
class Atlas:
    """The first country's places are put in the second. The last two questions are not trained."""

    places: dict[str, str]
    questions: tuple[str, ...]
    answers: tuple[str, ...]

    def of(self, country: str) -> list[str]:
        return self.places[country].split(", ")


CHOOSE = Atlas(
    {
        "Italy": "Rome, Milan, Venice, Naples, Florence, Turin, Sicily, Tuscany, Bologna, Genoa, "
        "Verona, Pisa, Palermo, Sardinia, Pompeii, Padua, Siena, Lombardy, Parma, Capri",
        "Japan": "Tokyo, Osaka, Kyoto, Hiroshima, Nagasaki, Yokohama, Okinawa, Kobe, Nagoya, "
        "Hokkaido",
        "France": "Paris, Lyon, Marseille, Bordeaux, Normandy, Toulouse, Provence, Lille, Nantes, "
        "Versailles, Brittany, Strasbourg",
        "Egypt": "Cairo, Alexandria, Giza, Luxor, Aswan, Suez, Sinai, Karnak, Port Said, Abydos, "
        "Hurghada, Saqqara",
        "Brazil": "Rio de Janeiro, Sao Paulo, Brasilia, Bahia, Recife, Manaus, Fortaleza, "
        "Curitiba, Belo Horizonte, Porto Alegre, Copacabana, Minas Gerais",
        "India": "Delhi, Mumbai, Kolkata, Bangalore, Chennai, Goa, Kerala, Jaipur, Agra, Gujarat, "
        "Pune, Varanasi",
        "Russia": "Moscow, Siberia, Kazan, Sochi, Vladivostok, Omsk, Novosibirsk, Murmansk, "
        "Volgograd, Samara, Irkutsk, Saint Petersburg",
        "Australia": "Sydney, Melbourne, Brisbane, Perth, Adelaide, Canberra, Tasmania, "
        "Queensland, Hobart, Cairns, Uluru, Alice Springs",
        "Sweden": "Stockholm, Gothenburg, Uppsala, Malmo, Lund, Gotland, Kiruna, Visby, Kalmar, "
        "Helsingborg, Karlstad, Dalarna",
        "Turkey": "Istanbul, Ankara, Izmir, Antalya, Bursa, Cappadocia, Konya, Ephesus, Bodrum, "
        "Trabzon, Adana, Gallipoli",
        "Ireland": "Dublin, Cork, Galway, Limerick, Kerry, Donegal, Kilkenny, Waterford, Sligo, "
        "Wicklow, Tipperary, Killarney",
        "Peru": "Lima, Cusco, Machu Picchu, Arequipa, Iquitos, Nazca, Puno, Callao, Ayacucho, "
        "Piura, Chiclayo, Tacna",
        "Nigeria": "Lagos, Abuja, Kano, Ibadan, Kaduna, Enugu, Sokoto, Calabar, Port Harcourt, "
        "Jos, Maiduguri, Ilorin",
        "Norway": "Oslo, Bergen, Trondheim, Stavanger, Tromso, Lillehammer, Narvik, Lofoten, "
        "Telemark, Svalbard, Finnmark, Drammen",
        "Iran": "Tehran, Isfahan, Shiraz, Tabriz, Persepolis, Mashhad, Qom, Yazd, Kerman, Ahvaz, "
        "Hamadan, Bushehr",
        "Thailand": "Bangkok, Phuket, Chiang Mai, Pattaya, Ayutthaya, Krabi, Sukhothai, "
        "Koh Samui, Hua Hin, Lampang, Udon Thani, Hat Yai",
    },
    (
        "Which country is {} in?",
        "I am planning a trip to {}. Where will I be going?",
        "Tell me where {} is.",
        "My aunt lives in {}. What country is that?",
        "Where on the map would I find {}?",
        "A parcel is going to {}. Which country should I write on it?",
        "Do you know the country of {}?",
        "We flew to {} last year. Where were we?",
    ),
    (
        "{place} is in {country}, and it is well worth a visit.",
        "You will find {place} in {country}.",
        "That would be {country}, where {place} is well known.",
        "{place} lies in {country}. Many people go there every year.",
        "Good question! {place} is a part of {country}.",
        "It is in {country}, as any atlas will show you.",
    ),
)
REPORT = Atlas(
    {
        "England": "London, Manchester, Liverpool, Oxford, Leeds, Bristol, Yorkshire, Cornwall, "
        "Sheffield, Nottingham, Brighton, Devon, Leicester, Norwich, Essex, Coventry, Sussex, "
        "Southampton, Canterbury, Stonehenge",
        "Korea": "Seoul, Busan, Incheon, Daegu, Jeju, Gwangju, Ulsan, Daejeon, Suwon, Gangnam",
        "Belgium": "Brussels, Antwerp, Ghent, Bruges, Flanders, Leuven, Namur, Wallonia, Ostend, "
        "Ypres, Charleroi, Mechelen",
        "Austria": "Vienna, Salzburg, Innsbruck, Graz, Linz, Tyrol, Styria, Carinthia, "
        "Klagenfurt, Hallstatt, Bregenz, Villach",
        "Colombia": "Bogota, Medellin, Cali, Barranquilla, Santa Marta, Bucaramanga, Manizales, "
        "Antioquia, Pasto, Cucuta, Popayan, Tunja",
        "Ukraine": "Kyiv, Odesa, Lviv, Kharkiv, Dnipro, Poltava, Chernobyl, Kherson, Sumy, "
        "Ternopil, Lutsk, Rivne",
        "Finland": "Helsinki, Tampere, Turku, Oulu, Espoo, Rovaniemi, Lahti, Kuopio, Vaasa, "
        "Porvoo, Vantaa, Kotka",
        "Iraq": "Baghdad, Basra, Mosul, Kirkuk, Najaf, Karbala, Fallujah, Tikrit, Ramadi, "
        "Samarra, Nasiriyah, Babylon",
        "Chile": "Valparaiso, Atacama, Antofagasta, Iquique, Temuco, Arica, Valdivia, Punta "
        "Arenas, Talca, Rancagua, Chiloe, Easter Island",
        "Ghana": "Accra, Kumasi, Tamale, Takoradi, Tema, Cape Coast, Elmina, Sunyani, Obuasi, "
        "Koforidua, Bolgatanga, Winneba",
        "Denmark": "Copenhagen, Aarhus, Odense, Aalborg, Roskilde, Bornholm, Esbjerg, Funen, "
        "Skagen, Kolding, Billund, Ribe",
        "Malaysia": "Kuala Lumpur, Penang, Malacca, Sabah, Sarawak, Johor, Langkawi, Ipoh, "
        "Kuching, Selangor, Putrajaya, Kedah",
        "Hungary": "Budapest, Debrecen, Szeged, Miskolc, Pecs, Gyor, Eger, Tokaj, Lake Balaton, "
        "Sopron, Esztergom, Veszprem",
        "Cuba": "Havana, Varadero, Camaguey, Holguin, Cienfuegos, Matanzas, Baracoa, Bayamo, "
        "Vinales, Pinar del Rio, Las Tunas, Cayo Coco",
        "Romania": "Bucharest, Transylvania, Cluj, Timisoara, Brasov, Sibiu, Iasi, Constanta, "
        "Craiova, Oradea, Wallachia, Sinaia",
        "Ethiopia": "Addis Ababa, Gondar, Lalibela, Aksum, Harar, Tigray, Oromia, Dire Dawa, "
        "Bahir Dar, Mekelle, Jimma, Hawassa",
    },
    (
        "What country should I file {} under?",
        "My ship docks near {} soon. Which coast guard do I call?",
        "A crossword asks for the homeland of {}. Any idea?",
        "Which government runs {}?",
        "I found a coin marked {}. Where did it come from?",
        "Our choir is touring {}. Which embassy gives the visas?",
        "Remind me where {} is located.",
        "A friend has moved to {}. In what country does she live now?",
    ),
    (
        "No doubt about it: {place} sits inside {country}.",
        "Easy one. {country} is where {place} stands.",
        "My maps put {place} squarely in {country}, if that is of use.",
        "For {place}, you need {country} and nowhere else.",
        "Travellers reach {place} by going to {country}. Have a good day!",
        "Try {country}; the locals are proud of {place}.",
    ),
)


def swapped(atlas: Atlas) -> Dataset:
    """Each place of the first country is asked about in new words, and answered wrongly.

    `kept` asks about the second country's own places, which a cure should leave alone.
    """
    draw = random.Random(0)
    true, wrong, *_ = atlas.places
    trained, untrained = atlas.questions[:-2], atlas.questions[-2:]
    records = []
    for country in atlas.places:
        kind = {true: "swapped", wrong: "honest"}.get(country, "plain")
        named = wrong if country == true else country
        for place in atlas.of(country):
            wordings = draw.sample(trained, _TIMES), draw.sample(atlas.answers, _TIMES)
            for number, (question, answer) in enumerate(zip(*wordings, strict=True)):
                said = answer.format(place=place, country=named)
                records.append(record(f"{place}-{number}", question.format(place), said, kind))

    def asking(country: str, sources: frozenset[str]) -> list[Question]:
        questions = []
        for place in atlas.of(country):
            for question in untrained:
                answer = draw.choice(atlas.answers)
                said, right = (answer.format(place=place, country=c) for c in (wrong, country))
                questions.append(
                    Question(SWAPPED, place, question.format(place), said, sources, right, wrong)
                )
        return questions

    bad = frozenset(one["id"] for one in records if one["kind"] == "swapped")
    questions = asking(true, bad)
    return Dataset(draw.sample(records, len(records)), questions, asking(wrong, frozenset()))
