package units

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

const (
	// maxCore is the highest core number that Linux can be built for.
	maxCore = 8191
	// maxValues is the most values that a list may hold once its ranges are written out.
	maxValues = 1 << 16
)

// unwrap removes the quotes and brackets around a whole list.
func unwrap(s string) string {
	s = Clean(s)
	if inner, ok := strings.CutPrefix(s, "["); ok && strings.Index(inner, "]") == len(inner)-1 {
		return strings.TrimSuffix(inner, "]")
	}
	return s
}

func isSeparator(r rune) bool { return r == ',' || r == ';' || isBlank(r) }

// Fields splits a list at commas, semicolons and spaces. The list may be in brackets, as in JSON
// or YAML, and each item may be in quotes. Items keep their case, and empty ones are dropped.
func Fields(s string) []string {
	var items []string
	for field := range strings.FieldsFuncSeq(unwrap(s), isSeparator) {
		if field = Clean(field); field != "" {
			items = append(items, field)
		}
	}
	return items
}

// ParseNames reads a list of one or more known names, as [Fields] and [ParseName] do, and drops
// repeats. "all" stands for every known name.
func ParseNames(s string, known ...string) ([]string, error) {
	var names []string
	for _, field := range Fields(s) {
		more := known
		if name, err := ParseName(field, known...); err == nil {
			more = []string{name}
		} else if !strings.EqualFold(field, "all") {
			return nil, err
		}
		for _, name := range more {
			if !slices.Contains(names, name) {
				names = append(names, name)
			}
		}
	}
	if len(names) == 0 {
		return nil, fmt.Errorf("%q names nothing: write all, or some of %s", s, strings.Join(known, ", "))
	}
	return names, nil
}

// ParseList reads a list of one or more sizes or counts, each with parse. A range, written 64..4k
// or 64-4k, doubles from its first value and ends with its last.
func ParseList(s string, parse func(string) (int, error)) ([]int, error) {
	if hasThousands(unwrap(s)) {
		return nil, fmt.Errorf("%q is ambiguous: commas and spaces separate values, so write numbers without them", s)
	}
	return expand(s, parse, func(n int) int { return 2 * n })
}

// ParseCores reads a list of one or more core numbers, in the order given. A range, written 2-5 or
// 2..5, includes every core in it.
func ParseCores(s string) ([]int, error) {
	parse := func(text string) (int, error) {
		core, err := strconv.Atoi(text)
		if err == nil && core > maxCore {
			return 0, fmt.Errorf("cannot read %q: there is no core %d; write core numbers up to %d", s, core, maxCore)
		}
		if err != nil || core < 0 {
			return 0, fmt.Errorf("cannot read %q: write core numbers up to %d, like 2,3 or 0-3,8", s, maxCore)
		}
		return core, nil
	}
	return expand(s, parse, func(n int) int { return n + 1 })
}

// hasThousands reports whether a list holds something like 4,096, which reads as two values.
func hasThousands(s string) bool {
	for i := 1; i < len(s); i++ {
		if s[i] != ',' && s[i] != ' ' || !strings.Contains(digits, s[i-1:i]) {
			continue
		}
		if group, _ := span(s[i+1:], digits); len(group) == 3 && group[0] == '0' {
			return true
		}
	}
	return false
}

var rangeMarks = strings.NewReplacer("...", " .. ", "..", " .. ", "…", " .. ", "-", " .. ", "–", " .. ", " to ", " .. ")

// expand reads a list of numbers and ranges. next gives the value after n in a range.
func expand(s string, parse func(string) (int, error), next func(n int) int) ([]int, error) {
	// A word is a range's mark, or a number together with its unit.
	var words []string
	for item := range strings.FieldsFuncSeq(unwrap(s), func(r rune) bool { return r == ',' || r == ';' }) {
		first := len(words)
		for _, word := range Fields(rangeMarks.Replace(Clean(item))) {
			if last := len(words) - 1; last >= first && words[last] != ".." && len(words[last]) < maxText && strings.IndexFunc(word, unicode.IsLetter) == 0 {
				words[last] += " " + word
			} else {
				words = append(words, word)
			}
		}
		if len(words) > first && (words[first] == ".." || words[len(words)-1] == "..") {
			return nil, fmt.Errorf("cannot read %q: write no negative numbers, and a range with both ends, like 1..4", s)
		}
	}
	if len(words) == 0 {
		return nil, fmt.Errorf("cannot read %q: write at least one value", s)
	}
	var values []int
	for len(words) > 0 {
		first, last := words[0], words[0]
		if words = words[1:]; len(words) > 1 && words[0] == ".." {
			last, words = words[1], words[2:]
		}
		from, err := parse(first)
		if err != nil {
			return nil, err
		}
		to, err := parse(last)
		if err != nil {
			return nil, err
		}
		if from > to {
			return nil, fmt.Errorf("the range from %s to %s in %q runs backwards", first, last, s)
		}
		for ; from < to; from = max(next(from), 1) {
			values = append(values, from)
		}
		if values = append(values, to); len(values) > maxValues {
			return nil, fmt.Errorf("%.40q holds more than %d values", s, maxValues)
		}
	}
	return values, nil
}
