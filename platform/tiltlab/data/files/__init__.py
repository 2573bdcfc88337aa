"""Table files and Hub data sets as plain records, whatever they are for."""
