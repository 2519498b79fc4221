def signed(response, problem):
    return 1 if len(response) % 2 else -1
