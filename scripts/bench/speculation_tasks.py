"""The requests of `bench_speculation`: ordinary ones, of the kinds that a small chat model is given."""

_PROGRAM = """\
def load_orders(path):
    orders = []
    with open(path) as file:
        for line in file:
            customer, item, count, price = line.strip().split(",")
            orders.append({"customer": customer, "item": item, "count": int(count), "price": float(price)})
    return orders


def total_by_customer(orders):
    totals = {}
    for order in orders:
        amount = order["count"] * order["price"]
        totals[order["customer"]] = totals.get(order["customer"], 0) + amount
    return totals


def print_report(orders):
    for customer, amount in sorted(total_by_customer(orders).items()):
        print(f"{customer}: {amount:.2f}")
"""
_SCRIPT = """\
function debounce(callback, delay) {
  let timer = null;
  return function (...values) {
    if (timer !== null) {
      clearTimeout(timer);
    }
    timer = setTimeout(() => {
      timer = null;
      callback.apply(this, values);
    }, delay);
  };
}

const input = document.querySelector("#search");
input.addEventListener("input", debounce((event) => {
  fetch("/api/search?q=" + encodeURIComponent(event.target.value))
    .then((response) => response.json())
    .then((results) => showResults(results));
}, 300));
"""
_LETTER = """\
Dear Ms Okafor,

Thank you for your order of twelve stoneware bowls, which we recieved on Monday. The bowls have been \
thrown and are now drying, and we plan to fire them at the end of next week. The blue glaze that you \
chose needs a second firing, so the whole order will take a little longer then we first said. We expect \
to send it on the 14th of March. If that date does not suit you, please let us know, and we will do our \
best to find another. An invoice is enclosed, and can be payed by bank transfer within thirty days.

With kind regards,
The Riverside Pottery"""
_SETTINGS = """\
{
  "name": "inventory-service",
  "port": 8080,
  "database": {"host": "localhost", "port": 5432, "user": "inventory", "pool_size": 10},
  "logging": {"level": "debug", "file": "inventory.log", "rotate_daily": true},
  "features": {"barcode_scanning": true, "low_stock_alerts": true, "supplier_portal": false},
  "allowed_origins": ["https://shop.example.com", "https://admin.example.com"]
}"""
_QUERY = """\
SELECT members.name, COUNT(loans.id) AS borrowed, MAX(loans.due_date) AS last_due
FROM members
JOIN loans ON loans.member_id = members.id
JOIN books ON books.id = loans.book_id
WHERE loans.returned_at IS NULL
  AND books.category IN ('history', 'science', 'travel')
GROUP BY members.name
HAVING COUNT(loans.id) > 2
ORDER BY borrowed DESC, members.name
LIMIT 20;"""

TASKS = {
    "edits": {
        "rename in Python": f"Rename the variable `orders` to `sales`. Give the whole program.\n\n{_PROGRAM}",
        "rename in JavaScript": f"Rename `timer` to `pending`. Give the whole code.\n\n{_SCRIPT}",
        "spelling": f"Correct the spelling mistakes in this letter. Give the whole letter.\n\n{_LETTER}",
        "a setting": f'```json\n{_SETTINGS}\n```\n\nRewrite this JSON with "level" set to "info".',
        "a table's name": f"```sql\n{_QUERY}\n```\n\nRewrite this query, with `loans` renamed to `rentals`.",
    },
    "writing": {
        "story": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
        "explanation": "Explain to a child why the sky is blue and sunsets are red.",
        "advice": "I am moving to a new city where I know nobody. How can I make friends?",
    },
}
