// Tally reads the output of go test -json. It prints each package's outcome, the output of what
// failed, and every reason for a skip. It fails if a test did, or was skipped for a missing tool.
package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
)

func main() {
	if !tally(os.Stdin, os.Stdout) {
		os.Exit(1)
	}
}

type test struct{ Package, Test string }

type event struct {
	test
	Action, Output string
	Elapsed        float64
}

var (
	missingTool = regexp.MustCompile(`apt(-get)? install|not installed|not found in \$PATH`)
	logLine     = regexp.MustCompile(`(?m)^\s+\S+\.go:\d+: (.*)$`)
)

func tally(r io.Reader, w io.Writer) (ok bool) {
	ok = true
	output := map[test][]byte{}
	counts, skips := map[string]int{}, map[string][]string{}
	for in := bufio.NewReader(r); ; {
		line, err := in.ReadBytes('\n')
		if err != nil {
			break
		}
		var e event
		if json.Unmarshal(line, &e) != nil {
			e = event{Action: "build-output", Output: string(line)}
		}
		switch e.Action {
		case "build-output":
			fmt.Fprint(w, e.Output)
		case "output":
			output[e.test] = append(output[e.test], e.Output...)
		case "pass", "skip", "fail":
			text := string(output[e.test])
			delete(output, e.test)
			if e.Test == "" {
				finishPackage(w, e, text, output)
				ok = ok && e.Action != "fail"
				continue
			}
			if e.Action == "skip" && missingTool.MatchString(text) {
				e.Action, text = "fail", text+"a skip for a missing tool is a failure here\n"
			}
			counts[e.Action]++
			switch e.Action {
			case "fail":
				fmt.Fprint(w, text)
			case "skip":
				why := reason(e.Test, text)
				skips[why] = append(skips[why], e.Test)
			}
		}
	}
	for _, why := range slices.Sorted(maps.Keys(skips)) {
		fmt.Fprintf(w, "skipped %d, such as %s: %s\n", len(skips[why]), skips[why][0], why)
	}
	fmt.Fprintf(w, "%d passed, %d failed, %d skipped\n", counts["pass"], counts["fail"], counts["skip"])
	return ok && counts["fail"] == 0
}

// finishPackage also prints the output of tests that a crash or a timeout left unfinished.
func finishPackage(w io.Writer, e event, text string, output map[test][]byte) {
	switch e.Action {
	case "pass":
		fmt.Fprintf(w, "ok  \t%s\t%.3fs\n", e.Package, e.Elapsed)
	case "fail":
		for t, unfinished := range output {
			if t.Package == e.Package {
				fmt.Fprintf(w, "%s", unfinished)
			}
		}
		fmt.Fprint(w, text)
	}
}

// reason returns the last message that a skipped test logged.
func reason(name, text string) string {
	logged := logLine.FindAllStringSubmatch(text, -1)
	if logged == nil {
		return "no reason given"
	}
	return strings.ReplaceAll(logged[len(logged)-1][1], name+" is", "it is")
}
