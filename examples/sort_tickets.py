"""Route support tickets with an LLM: `python examples/sort_tickets.py [MODEL]`.

It joins the cluster in RAY_ADDRESS, or starts a private one. A second run finds every answer in runs/tickets.
"""

import sys
from typing import Literal

import ray.data
from pydantic import BaseModel

import bfdet_ray

PROMPT = """A customer wrote: "{text}"

Which team should answer: billing (money), delivery (parcels) or software (the app)? Reply in JSON."""
TICKETS = [
    "I was charged twice for my order.",
    "My parcel has not arrived.",
    "The app crashes when I open it.",
    "My parcel has not arrived.",
]


class Ticket(BaseModel, extra="forbid"):
    team: Literal["billing", "delivery", "software"]


def main(model: str = bfdet_ray.LlmConfig().model) -> None:
    with bfdet_ray.connect(bfdet_ray.ClusterConfig()):
        tickets = ray.data.from_items([{"text": text} for text in TICKETS])  # Or read_parquet("s3://...").
        llm = bfdet_ray.LlmConfig(model=model, temperature=0)
        for row in bfdet_ray.ask_llm(tickets, PROMPT, Ticket, llm=llm, cache="runs/tickets").iter_rows():
            print(row["answer"], row["text"])


if __name__ == "__main__":
    main(*sys.argv[1:])
