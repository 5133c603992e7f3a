# Starts a terminal in `make lab`. Your own settings come first, since they may put another Python
# on the path, as pyenv and conda do.
if [ -f ~/.bashrc ]; then . ~/.bashrc; fi
. "$COURSE_ENV/bin/activate"
