"""`@wg.function`: all that lies between a formula with its plans, and the user with torch."""
