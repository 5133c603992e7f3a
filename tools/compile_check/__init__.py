"""Put every kernel and lesson through the real GPU and TPU compilers: make compile-check"""


def require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)
