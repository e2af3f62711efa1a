"""`python -m feedline`, for where the command is not on the PATH."""

from feedline.cli import main

if __name__ == "__main__":
    main()
