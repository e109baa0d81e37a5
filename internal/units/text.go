// Package units reads the values of every flag and environment variable, in the forms that people
// type, and prints figures.
//
// Case, surrounding space and surrounding quotes never matter. Text that could mean two things is
// refused with a message that gives both readings. Every error quotes the value.
package units

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

// maxText is the longest number, in bytes, that is worth reading.
const maxText = 100

// closingQuote maps each opening quote to its partner.
var closingQuote = map[rune]string{'"': `"`, '\'': `'`, '`': "`", '“': "”", '‘': "’"}

// isBlank includes the byte order mark and the zero-width space, which come along with pasted text.
func isBlank(r rune) bool { return unicode.IsSpace(r) || r == '\ufeff' || r == '\u200b' }

// Clean removes the space and the quotes around a value. Docker's env files, for one, pass both on.
func Clean(s string) string {
	for {
		s = strings.TrimFunc(s, isBlank)
		opening, size := utf8.DecodeRuneInString(s)
		closing, quoted := closingQuote[opening]
		inner, closed := strings.CutSuffix(s[size:], closing)
		if !quoted || !closed || strings.Contains(inner, closing) {
			return s
		}
		s = inner
	}
}

// ParseBool reads 1, true, yes, on or enabled, their opposites, and their usual short forms.
func ParseBool(s string) (bool, error) {
	switch strings.ToLower(Clean(s)) {
	case "1", "t", "true", "y", "yes", "on", "enable", "enabled":
		return true, nil
	case "0", "f", "false", "n", "no", "off", "disable", "disabled":
		return false, nil
	}
	return false, fmt.Errorf("cannot read %q: write 1 or 0, true or false, on or off", s)
}

// ParseName returns the known name that s spells. An underscore may stand for a hyphen.
func ParseName(s string, known ...string) (string, error) {
	fold := func(name string) string { return strings.ReplaceAll(strings.ToLower(name), "_", "-") }
	want := fold(Clean(s))
	if i := slices.IndexFunc(known, func(name string) bool { return fold(name) == want }); i >= 0 {
		return known[i], nil
	}
	return "", fmt.Errorf("%q is not one of %s", s, strings.Join(known, ", "))
}

// OrZero returns a parser that also reads "0", with or without a unit, "off" and "none" as zero.
func OrZero[T ~int | ~int64](parse func(string) (T, error)) func(string) (T, error) {
	return func(s string) (T, error) {
		text := strings.ToLower(Clean(s))
		if text == "0" || text == "off" || text == "none" {
			return 0, nil
		}
		if unit, ok := strings.CutPrefix(text, "0"); ok && !strings.ContainsAny(unit, "0123456789") {
			if _, err := parse("1" + unit); err == nil {
				return 0, nil
			}
		}
		return parse(s)
	}
}

// Env stores the value of an environment variable in *p. It leaves *p alone if the variable is
// unset or empty, or cannot be read. An error begins with the variable's name.
func Env[T any](p *T, name string, parse func(string) (T, error)) error {
	text := os.Getenv(name)
	if text == "" || Clean(text) == "" {
		return nil
	}
	if err := Into(p, parse)(Clean(text)); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

// Into returns a function for [flag.Func] that stores the value it reads in *p.
func Into[T any](p *T, parse func(string) (T, error)) func(string) error {
	return func(s string) error {
		value, err := parse(s)
		if err == nil {
			*p = value
		}
		return err
	}
}
