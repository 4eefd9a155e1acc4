// The tracer does not depend on the list of variables on the program's first stack.
//$ build; harden -- ./p; same; tacit trace -o t -- out/p
int main(int argc, char **argv, char **variables) {
    for (; *variables; variables++) *variables = (char *)9;
}
