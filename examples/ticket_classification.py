"""Ticket classification: one forced call for each ticket, so every label is a valid enum value.

python examples/ticket_classification.py "I was charged twice this month."
"""

import sys
from typing import Literal

from surecall import OpenAI, Toolbox, tool

SYSTEM_PROMPT = "You sort a software company's support tickets. File each ticket that you are given."
TICKETS = [
    "I was charged twice for March. Please send one payment back.",
    "The app crashes on start since the update, and none of our staff can work.",
    "It would be nice to have a dark theme one day.",
    "I forgot my password and the reset email does not arrive.",
]


@tool(
    examples=[
        ("Checkout fails for all our customers!", {"category": "bug", "priority": "high"}),
        ("Where can I download last year's invoices?", {"category": "billing", "priority": "low"}),
    ]
)
def file_ticket(
    category: Literal["billing", "bug", "feature_request", "account"],
    priority: Literal["low", "normal", "high"],
) -> dict:
    """File a support ticket.

    Args:
        category: billing for payments, bug for faults, feature_request for wishes, account for logging in.
        priority: high if people cannot work, low if it can wait, else normal.
    """
    return {"category": category, "priority": priority}


def main(client, tickets):
    toolbox = Toolbox([file_ticket])
    for ticket in tickets or TICKETS:
        messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": ticket}]
        # The call's arguments are the labels, so one round is enough.
        result = toolbox.run(
            client, messages, tool_choice="required", parallel_tool_calls=False, max_rounds=1, temperature=0
        )
        print("{category:16}{priority:8}".format(**result.calls[0].result) + ticket)


if __name__ == "__main__":
    main(OpenAI(), sys.argv[1:])
