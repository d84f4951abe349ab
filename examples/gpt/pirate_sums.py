"""Prints conversations as JSON Lines, to try fine-tuning on."""

import json
import random

random.seed(0)
for _ in range(400):
    a, b = random.randint(1, 20), random.randint(1, 20)
    question = {"role": "user", "content": f"What is {a} plus {b}?"}
    answer = {"role": "assistant", "content": f"Arr, that be {a + b} doubloons, matey!"}
    print(json.dumps({"messages": [question, answer]}))
