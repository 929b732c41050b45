"""The requests of `speculation.py`: ordinary ones, of the kinds that a small chat model is given."""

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
_SHELL = """\
#!/bin/sh
set -e
source_dir=/srv/photos
backup_dir=/mnt/backup/photos
stamp=$(date +%Y-%m-%d)

mkdir -p "$backup_dir/$stamp"
rsync -a --delete "$source_dir/" "$backup_dir/$stamp/"
find "$backup_dir" -maxdepth 1 -type d -mtime +30 -exec rm -r {} +
echo "Copied $source_dir to $backup_dir/$stamp" >> /var/log/backup.log"""
_COMPOSE = """\
services:
  web:
    image: nginx:1.25
    ports:
      - "8080:80"
    volumes:
      - ./site:/usr/share/nginx/html
    depends_on:
      - database
  database:
    image: postgres:15
    environment:
      POSTGRES_USER: library
      POSTGRES_DB: catalogue
    restart: unless-stopped"""
_C = """\
int binary_search(const int *values, int count, int wanted) {
    int low = 0;
    int high = count - 1;
    while (low <= high) {
        int middle = low + (high - low) / 2;
        if (values[middle] == wanted) {
            return middle;
        } else if (values[middle] < wanted) {
            low = middle + 1;
        } else {
            high = middle - 1;
        }
    }
    return -1;
}"""
_NOTICE = """\
The library will be closed on Tuesday, 3 June, while the heating system is replaced. Books that are due on \
that day may be returned a day later without a fine, or left in the box beside the main door. The reading \
group, which usually meets in the upstairs room, will meet in the church hall at seven o'clock instead. \
Computers and printers will be available again from nine the next morning. We are sorry for the trouble, \
and we thank all our readers for their patience."""
_PAGE = """\
<form action="/subscribe" method="post" class="newsletter">
  <h2>Join our newsletter</h2>
  <label for="name">Your name</label>
  <input type="text" id="name" name="name" required>
  <label for="email">Your email address</label>
  <input type="email" id="email" name="email" required>
  <p class="note">We write once a month, and you can leave at any time.</p>
  <button type="submit">Subscribe</button>
</form>"""
_CLASS = """\
class Account:
    def __init__(self, owner, balance=0):
        self.owner = owner
        self.balance = balance

    def deposit(self, amount):
        if amount <= 0:
            raise ValueError("The amount must be positive")
        self.balance += amount

    def withdraw(self, amount):
        if amount > self.balance:
            raise ValueError("There is not enough money")
        self.balance -= amount"""
_STYLE = """\
.card {
  background: #ffffff;
  border: 1px solid #d0d7de;
  border-radius: 6px;
  padding: 16px;
}
.card h2 {
  color: navy;
  font-size: 1.25rem;
  margin: 0 0 8px;
}
.card a:hover {
  color: navy;
  text-decoration: underline;
}"""

# The drafter's constants were chosen on the first kind, and never on the second.
TASKS = {
    "edits": {
        "rename in Python": f"Rename the variable `orders` to `sales`. Give the whole program.\n\n{_PROGRAM}",
        "rename in JavaScript": f"Rename `timer` to `pending`. Give the whole code.\n\n{_SCRIPT}",
        "spelling": f"Correct the spelling mistakes in this letter. Give the whole letter.\n\n{_LETTER}",
        "a setting": f'```json\n{_SETTINGS}\n```\n\nRewrite this JSON with "level" set to "info".',
        "a table's name": f"```sql\n{_QUERY}\n```\n\nRewrite this query, with `loans` renamed to `rentals`.",
    },
    "other edits": {
        "a shell script": f"```sh\n{_SHELL}\n```\n\nRewrite this script to keep backups for 90 days.",
        "YAML": f"```yaml\n{_COMPOSE}\n```\n\nRewrite this file with postgres:16 as the database's image.",
        "rename in C": f"```c\n{_C}\n```\n\nRewrite this function, with `middle` renamed to `mid`.",
        "a date": f"Rewrite this notice with the date changed to Thursday, 5 June.\n\n{_NOTICE}",
        "HTML": f'```html\n{_PAGE}\n```\n\nRewrite this form so that the button says "Sign up".',
        "type hints": f"```python\n{_CLASS}\n```\n\nRewrite this class with type hints.",
        "CSS": f"```css\n{_STYLE}\n```\n\nRewrite this style sheet, with navy changed to teal.",
    },
    "writing": {
        "story": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
        "explanation": "Explain to a child why the sky is blue and sunsets are red.",
        "advice": "I am moving to a new city where I know nobody. How can I make friends?",
    },
}
