import sys

from gridsight.cli import main

if __name__ == "__main__":
    sys.exit(main())
