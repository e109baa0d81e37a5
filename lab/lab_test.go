//go:build linux

package main

import (
	"strings"
	"testing"
)

func TestJudge(t *testing.T) {
	for output, want := range map[string]string{
		"--- PASS: TestLabA (0.1s)\nPASS\n":                                                                      "",
		"    a_test.go:9: TestLabA is a long run; enable it\n--- SKIP: TestLabA (0s)\n":                          "",
		"    a_test.go:9: TestLabAB is a long run;\n--- SKIP: TestLabAB (0s)\n    --- SKIP: TestLabC/sub (0s)\n": "in the lab: TestLabC/sub",
		"testing: warning: no tests to run\nPASS\n":                                                              "no test matches",
	} {
		if err := judge(output); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("judge(%q) = %v, want %q", output, err, want)
		}
	}
}

func TestFindPackages(t *testing.T) {
	pkgs, err := findPackages(t.Context(), []string{"../internal/testing/labtest/...", "../internal/testing/leaktest"}, "^TestLab/sub")
	if err != nil || len(pkgs) != 1 || pkgs[0].binary() != "labtest.test" {
		t.Errorf("got %v, %v; want labtest alone", pkgs, err)
	}
}
