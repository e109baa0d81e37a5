package main

import (
	"strings"
	"testing"
)

func TestTally(t *testing.T) {
	said := func(text string) string {
		return `{"Action":"output","Package":"p","Test":"TestA","Output":"    a_test.go:1: ` + text + `\n"}` + "\n"
	}
	ended := func(test, pkg string) string {
		return `{"Action":"` + test + `","Package":"p","Test":"TestA"}` + "\n" + `{"Action":"` + pkg + `","Package":"p"}` + "\n"
	}
	for _, c := range []struct {
		name, events, want string
		ok                 bool
	}{
		{"pass", ended("pass", "pass"), "1 passed, 0 failed, 0 skipped", true},
		{"failure", said("wrong") + ended("fail", "fail"), "a_test.go:1: wrong", false},
		{"crash", said("last words") + ended("run", "fail"), "last words", false},
		{"skip", said("needs the lab") + ended("skip", "pass"), "skipped 1, such as TestA: needs the lab", true},
		{"missing tool", said("apt-get install x") + ended("skip", "pass"), "0 passed, 1 failed", false},
	} {
		var out strings.Builder
		if ok := tally(strings.NewReader(c.events), &out); ok != c.ok || !strings.Contains(out.String(), c.want) {
			t.Errorf("%s: got %v and %q, want %v and %q", c.name, ok, out.String(), c.ok, c.want)
		}
	}
}
