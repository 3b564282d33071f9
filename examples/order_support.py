"""订单客服：查询 SQLite 数据库中的订单，退款前先请用户确认。

Order support in Chinese, on a SQLite database, with a confirmation before each refund.

python examples/order_support.py "我有哪些订单？" "订单 A1001 的耳机坏了，请退款。"
"""

import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from surecall import Injected, OpenAI, Toolbox, tool
from surecall.toolbox import ToolError

SYSTEM_PROMPT = "你是网店客服。请用工具查询订单或办理退款，并用中文简短回答。"
QUESTIONS = ["订单 A1002 到哪了？", "订单 A1001 的耳机坏了，请退款。"]
ORDERS = [
    ("A1001", "u1", "蓝牙耳机", 29900, "已签收"),
    ("A1002", "u1", "机械键盘", 45950, "运输中"),
    ("B2001", "u2", "台灯", 8900, "已签收"),
]


def create_database(path: Path) -> None:
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(
            "CREATE TABLE orders "
            "(id TEXT PRIMARY KEY, user_id TEXT, item TEXT, amount_fen INTEGER, status TEXT)"
        )
        db.executemany("INSERT INTO orders VALUES (?, ?, ?, ?, ?)", ORDERS)


def run_query(path: Path, sql: str, *values: object) -> list[dict]:
    # 工具在各自的线程里同时运行，所以每次调用单独连接。
    with closing(sqlite3.connect(path)) as db, db:
        rows = db.execute(sql, values).fetchall()
    return [
        {"订单号": order_id, "商品": item, "金额": f"{amount_fen / 100:.2f}元", "状态": status}
        for order_id, _, item, amount_fen, status in rows
    ]


# 用户编号由程序注入：模型看不到它，也就无法查询或退掉别人的订单。
def list_orders(user_id: Injected[str], database: Injected[Path]) -> list[dict]:
    """列出用户的全部订单。"""
    return run_query(database, "SELECT * FROM orders WHERE user_id = ?", user_id)


@tool(examples=[("订单 C3003 发货了吗？", {"order_id": "C3003"})])
def get_order(order_id: str, user_id: Injected[str], database: Injected[Path]) -> dict:
    """查询一个订单的状态和金额。"""
    orders = run_query(database, "SELECT * FROM orders WHERE id = ? AND user_id = ?", order_id, user_id)
    if not orders:
        raise ToolError(f"没有找到订单 {order_id}。")
    return orders[0]


@tool(
    confirm=True,
    permission="orders:write",
    timeout=10,
    examples=[("订单 C3003 请退款。", {"order_id": "C3003"})],
)
def refund(order_id: str, user_id: Injected[str], database: Injected[Path]) -> dict:
    """为一个已签收的订单全额退款。"""
    # 检查和修改是同一条语句，所以同一个订单不会退两次。
    sql = "UPDATE orders SET status = '已退款' WHERE id = ? AND user_id = ? AND status = '已签收' RETURNING *"
    refunded_orders = run_query(database, sql, order_id, user_id)
    if not refunded_orders:
        raise ToolError(f"订单{get_order(order_id, user_id, database)['状态']}，不能退款。")
    return refunded_orders[0]


# 只有这三个是工具。run_query 能执行任意 SQL，不能交给模型。
TOOLS = [list_orders, get_order, refund]


def confirm_refund(call) -> bool:
    answer = input(f"  确认为订单 {call.arguments['order_id']!r} 退款吗？[y/N] ")
    return answer.strip().lower() in ("y", "yes", "是")


def main(client, questions):
    with tempfile.TemporaryDirectory() as directory:
        database = Path(directory) / "orders.db"
        create_database(database)
        toolbox = Toolbox(TOOLS, inject={"database": database})
        messages = [{"role": "system", "content": SYSTEM_PROMPT}]
        for question in questions or QUESTIONS:
            print(f"\n> {question}")
            result = toolbox.run(
                client,
                [*messages, {"role": "user", "content": question}],
                confirm=confirm_refund,
                permissions={"orders:write"},
                inject={"user_id": "u1"},
                temperature=0,
                max_tokens=200,
            )
            for call in result.calls:
                print(f"  {call.name}({call.arguments}) -> {call.error or call.result}")
            print(result.text or f"（已停止：{result.status}）")
            messages = result.messages
        print("\n数据库：", list_orders("u1", database))


if __name__ == "__main__":
    main(OpenAI(), sys.argv[1:])
