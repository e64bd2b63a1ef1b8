"""What the scheduler relies on: who takes part in a round, in which steps, and how a request recovers."""
