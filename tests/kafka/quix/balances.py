"""A Quix Streams application that keeps each account's balance, and writes it out after every payment.

Its arguments are the bootstrap addresses, its group, the folder for its state, and the topics to read and to write.
"""

import sys

from quixstreams import Application, State


def book(payment: dict, state: State) -> int:
    """Closing an account forgets its balance."""
    if payment.get("closes"):
        state.delete("balance")
        return 0
    balance = state.get("balance", 0) + payment["amount"]
    state.set("balance", balance)
    return balance


def main() -> None:
    bootstrap, group, state_dir, payments, balances = sys.argv[1:]
    application = Application(
        bootstrap,
        consumer_group=group,
        state_dir=state_dir,
        auto_offset_reset="earliest",
        # The changelog gets one record for each changed key at each commit, and it should have many.
        commit_every=20,
        commit_interval=0.2,
        consumer_poll_timeout=0.1,
    )
    application.dataframe(application.topic(payments)).apply(book, stateful=True).to_topic(application.topic(balances))
    application.run()


if __name__ == "__main__":
    main()
