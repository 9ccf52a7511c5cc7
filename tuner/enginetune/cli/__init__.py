"""The `enginetune` command."""


def main() -> None:
    from enginetune.cli.app import run

    run()
