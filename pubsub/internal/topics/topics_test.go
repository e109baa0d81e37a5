package topics

import (
	"regexp"
	"strings"
	"testing"
)

func TestMalformedPatterns(t *testing.T) {
	for pattern, want := range map[string]string{
		"a..b": "empty token", ".a": "empty token", "a.": "empty token", "a.>.b": "last token", ">.>": "last token",
		"md.eq*": "whole token", "a.>>": "whole token", "a. b": "white space", "a.*\n": "white space",
	} {
		if err := CheckPattern(pattern); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: %v", pattern, err)
		}
	}
}

func TestNamerFollowsChanges(t *testing.T) {
	n := Namer{Set: new(Set)}
	for _, on := range []bool{true, false, true} {
		n.Set.SetPatterns([]string{"a.*"}, on)
		if got := n.Name([]byte("a.b")); (got == "a.b") != on {
			t.Errorf("with the pattern %v: %q", on, got)
		}
	}
}

// FuzzPatterns compares a set with regular expressions, before and after a removal.
func FuzzPatterns(f *testing.F) {
	for _, topic := range []string{"a", "a.b", "a.b.c", "a.*", "a..c", "a.", "b.b", ">"} {
		f.Add("a.*", "a.>", topic)
		f.Add("*.b.c", "*", topic)
		f.Add("a.b", "a.b.*", topic)
	}
	f.Fuzz(func(t *testing.T, first, second, topic string) {
		ascii := !strings.ContainsFunc(first+second+topic, func(r rune) bool { return r > 127 })
		if CheckPattern(first) != nil || CheckPattern(second) != nil || first == second || !ascii || len(first+second) > 500 {
			return
		}
		matches := func(pattern string) bool {
			expression := strings.NewReplacer(`\*`, `[^.]+`, ">", `[^.].*`).Replace(regexp.QuoteMeta(pattern))
			return regexp.MustCompile("(?s)^" + expression + "$").MatchString(topic)
		}
		var s Set
		s.SetPatterns([]string{first, second}, true)
		both := s.Match([]byte(topic))
		s.SetPatterns([]string{second}, false)
		if one := s.Match([]byte(topic)); both != (matches(first) || matches(second)) || one != matches(first) {
			t.Errorf("%q matches both %v, and the first %v", topic, both, one)
		}
		if s.SetPatterns([]string{first}, false); len(s.patterns.children) > 0 {
			t.Error("an empty set keeps memory")
		}
	})
}
