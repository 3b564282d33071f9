"""Document search as a tool, with SQLite's full-text index. The answer is streamed.

python examples/document_search.py "How many days of holiday do I get?"
surecall chat --tools examples/document_search.py
"""

import re
import sqlite3
import sys

from surecall import Injected, OpenAI, Toolbox

SYSTEM_PROMPT = (
    "Answer questions about the staff handbook from its search results. If they do not say, say so."
)
QUESTIONS = ["How many days of holiday do I get?", "What should I do if I lose my laptop?"]
HANDBOOK = {
    "Holiday": "Staff get 27 days of paid holiday (vacation) a year. Up to 5 days carry over.",
    "Expenses": "Claim expenses within 30 days, with receipts. Meals are paid up to 45 euros a day.",
    "Remote work": "You may work from home three days a week. Working abroad needs your manager's approval.",
    "Equipment": "Report a lost or stolen laptop to the IT desk, on extension 4100, within 24 hours.",
    "Sick leave": "Tell your manager before 10:00. A doctor's note is needed from the fourth day of illness.",
}


def build_index(documents: dict[str, str]) -> sqlite3.Connection:
    # Tools run on worker threads.
    index = sqlite3.connect(":memory:", check_same_thread=False)
    index.execute("CREATE VIRTUAL TABLE pages USING fts5(title, text, tokenize = porter)")
    index.executemany("INSERT INTO pages VALUES (?, ?)", documents.items())
    return index


def search_handbook(query: str, index: Injected[sqlite3.Connection]) -> list[dict]:
    """Search the staff handbook.

    Args:
        query: A few key words.
    """
    # Quote each word, so that FTS5 does not parse it as an operator.
    match_query = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query)) or '""'
    sql = "SELECT title, text FROM pages WHERE pages MATCH ? ORDER BY rank LIMIT 2"
    rows = index.execute(sql, [match_query])
    return [{"title": title, "text": text} for title, text in rows]


toolbox = Toolbox([search_handbook], inject={"index": build_index(HANDBOOK)})


def main(client, questions):
    for question in questions or QUESTIONS:
        print(f"\n> {question}")
        messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": question}]
        # tool_choice applies only to the first round, so the model searches and then answers.
        for event in toolbox.stream(client, messages, tool_choice="required", temperature=0):
            if event.type == "text":
                print(event.text, end="", flush=True)
            elif event.type == "result":
                summary = event.call.error or [page["title"] for page in event.call.result]
                print(f"  searched {event.call.arguments}: {summary}")
            elif event.type == "finished":
                print("" if event.result.text else f"(stopped: {event.result.status})")


if __name__ == "__main__":
    main(OpenAI(), sys.argv[1:])
