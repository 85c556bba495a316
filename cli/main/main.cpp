#include "cli/command_table.h"

int main(int argc, char** argv) { return gorgon::run_commands(gorgon::command_table(), argc, argv); }
