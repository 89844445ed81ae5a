from transformers import AutoTokenizer

BATCHES = (
    ["The night train to the coast leaves at nine."],
    ["Where is the nearest station?", "Heavy rain closed the mountain road for most of the week."],
)


def samples():
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    for sentences in BATCHES:
        yield tokenizer(sentences, padding=True, return_token_type_ids=False, return_tensors="pt")
