"""The chats that drafts are measured on. None was used to tune how guesses are chosen."""

_CODE = """```python
class Inventory:
    def __init__(self):
        self.stock = {}

    def add(self, item, amount):
        if amount <= 0:
            raise ValueError("amount must be positive")
        self.stock[item] = self.stock.get(item, 0) + amount

    def remove(self, item, amount):
        if self.stock.get(item, 0) < amount:
            raise KeyError(f"not enough {item} in stock")
        self.stock[item] -= amount

    def report(self):
        for item in sorted(self.stock):
            print(f"{item}: {self.stock[item]}")
```"""
_LETTER = (
    "Thank you for your letter of last week. We have now recieved the two boxes of spare parts, and both "
    "were in good condition. The third box, which should hold the pump and its cables, has still not "
    "arrived. Our engineers cannot finish the repair without it, so we would be greatful if you could ask "
    "the carrier where it is. If it has been lost, please send another one before the end of the month, and "
    "we will pay for both shipments seperately."
)
_PASSAGE = (
    "Honeybees tell each other where flowers are by dancing on the comb. A forager that has found a good "
    "patch runs a short straight line while shaking her body, circles back, and runs it again. The angle of "
    "the line gives the direction of the flowers from the sun, and its length gives their distance. Other "
    "workers follow her in the dark, read the dance by touch, and then fly out to a place that they have "
    "never seen."
)
_CONFIG = """```yaml
server:
  host: localhost
  port: 8080
  workers: 4
  timeout_seconds: 30
database:
  engine: postgres
  name: shop
  user: shop_reader
  pool_size: 10
logging:
  level: info
  file: /var/log/shop/server.log
  keep_days: 14
```"""

EDITING = {
    "edit code": f"Rename the method report to show in this code, and print the whole class:\n\n{_CODE}",
    "correct a letter": f"Fix the spelling in this text, and change nothing else:\n\n{_LETTER}",
    "quote a passage": f"Quote this passage exactly:\n\n{_PASSAGE}",
    "edit a config": f"Change the port to 9090 in this file, and print all of it:\n\n{_CONFIG}",
}
FREE = {
    "explain": "Explain why the seasons change.",
    "story": "Write a story about a girl who finds a map in an old coat.",
    "advice": "How should I prepare for my first job interview?",
    "write code": "Write a Python function that checks whether a number is prime, and explain how it works.",
}
