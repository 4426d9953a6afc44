#!/usr/bin/python3 -u
"""A stub of `condor_vm-gahp`, which runs on the node. It answers the starter, and starts no VM."""

import sys

TEST_MODE, STANDALONE_MODE = "0", "3"
RESULTS = {"START": "1", "STOP": "NULL", "GETPID": "0", "STATUS": "STATUS=Running"}
COMMANDS = {f"CONDOR_VM_{name}": result for name, result in RESULTS.items()}


def serve_starter():
    print("$VMGahpVersion 0.0.1 stub $")
    results = []
    while (words := input().split())[0] != "QUIT":
        if words[0] == "COMMANDS":
            print("S QUIT RESULTS SUPPORT_VMS CLASSAD CLASSAD_END", *COMMANDS)
        elif words[0] == "SUPPORT_VMS":
            print("S kvm")
        elif words[0] == "RESULTS":
            print(f"S {len(results)}", *results, sep="\n")
            results = []
        elif words[0] in COMMANDS:
            results.append(f"{words[1]} 0 {COMMANDS[words[0]]}")
            print("S")
        elif words[0] in ("CLASSAD", "CLASSAD_END"):
            print("S")
    print("S")


if __name__ == "__main__":
    mode = sys.argv[sys.argv.index("-M") + 1]
    if mode == TEST_MODE:
        print('VM_GAHP_VERSION = "0.0.1"\nVM_Type = "kvm"\nVM_Memory = 4096')
    elif mode == STANDALONE_MODE:
        serve_starter()
