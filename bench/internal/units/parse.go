// Package units reads sizes, counts and durations as people type them, and prints figures.
// Text that could mean two things is refused with both readings.
package units

import (
	"fmt"
	"math/big"
	"regexp"
	"strconv"
	"strings"
	"time"
)

var quantity = regexp.MustCompile(`^([0-9][0-9_]*(?:\.[0-9]+)?|\.[0-9]+)(e[0-9]{1,2})? *([A-Za-z/]*)$`)

// split returns the number and the unit in s.
func split(s, example string) (*big.Rat, string, error) {
	if m := quantity.FindStringSubmatch(strings.TrimSpace(s)); m != nil {
		if n, ok := new(big.Rat).SetString(strings.ReplaceAll(m[1], "_", "") + m[2]); ok {
			if whole, part, _ := strings.Cut(m[1], "."); len(part) == 3 && whole != "0" && m[2]+m[3] == "" {
				return nil, "", fmt.Errorf("%q is ambiguous: write %s%s without the point", s, whole, part)
			}
			return n, m[3], nil
		}
	}
	return nil, "", fmt.Errorf("cannot read %q: write it like %s", s, example)
}

func scale(s string, n *big.Rat, factor int64) (int, error) {
	n.Mul(n, big.NewRat(factor, 1))
	switch {
	case !n.IsInt():
		return 0, fmt.Errorf("%q is not a whole number", s)
	case n.Sign() == 0:
		return 0, fmt.Errorf("%q must be above zero", s)
	case n.Num().BitLen() > 48:
		return 0, fmt.Errorf("%q is too large", s)
	}
	return int(n.Num().Int64()), nil
}

// ParseSize reads a number of bytes. As in iperf and perftest, k, M and G alone are powers of 1024,
// like KiB, MiB and GiB. kB, MB and GB mean different things to different people and are refused.
func ParseSize(s string) (int, error) {
	const example = "64, 64k, 64KiB or 1MiB"
	n, unit, err := split(s, example)
	if err != nil {
		return 0, err
	}
	unit = strings.ToLower(unit)
	if unit == "" || unit == "b" || unit == "byte" || unit == "bytes" {
		return scale(s, n, 1)
	}
	if power := strings.IndexByte("kmg", unit[0]) + 1; power > 0 {
		switch unit[1:] {
		case "", "i", "ib":
			return scale(s, n, 1<<(10*power))
		case "b":
			number, _ := n.Float64()
			return 0, fmt.Errorf("%q is ambiguous: write %g%ciB for powers of 1024, or %.0f for powers of 1000",
				s, number, "KMG"[power-1], number*[]float64{1e3, 1e6, 1e9}[power-1])
		}
	}
	return 0, fmt.Errorf("unknown unit in %q: write it like %s", s, example)
}

// ParseCount reads a count or a rate per second, in which k is 1000 and M is a million.
func ParseCount(s string) (int, error) {
	const example = "100, 10k or 1.5M"
	n, unit, err := split(s, example)
	if err != nil {
		return 0, err
	}
	factor := map[string]int64{"": 1, "k": 1e3, "m": 1e6}[strings.TrimSuffix(strings.ToLower(unit), "/s")]
	if factor == 0 {
		return 0, fmt.Errorf("unknown unit in %q: write it like %s", s, example)
	}
	return scale(s, n, factor)
}

var longUnits = strings.NewReplacer(" ", "", "msec", "ms", "seconds", "s", "second", "s", "secs", "s", "sec", "s",
	"minutes", "m", "minute", "m", "mins", "m", "min", "m", "hours", "h", "hour", "h")

// ParseDuration reads a positive duration, which must have a unit.
func ParseDuration(s string) (time.Duration, error) {
	text := longUnits.Replace(strings.ToLower(s))
	if n, err := strconv.ParseFloat(text, 64); err == nil && n > 0 {
		return 0, fmt.Errorf("%q is ambiguous: write %[2]ss or %[2]sms", s, text)
	}
	d, err := time.ParseDuration(text)
	if err != nil || d <= 0 {
		return 0, fmt.Errorf("cannot read %q: write a time above zero, like 200ms, 5s or 1m30s", s)
	}
	return d, nil
}

var thousands = regexp.MustCompile(`^[0-9]{1,3},0[0-9]{2}\b|,[0-9]{1,3},0[0-9]{2}\b`)

// ParseList reads values separated by commas. A range such as 64..4k doubles from its first value,
// and ends with its last.
func ParseList(s string, parse func(string) (int, error)) ([]int, error) {
	if thousands.MatchString(s) {
		return nil, fmt.Errorf("%q is ambiguous: commas separate values, so write numbers without them", s)
	}
	var values []int
	for item := range strings.SplitSeq(s, ",") {
		first, last, isRange := strings.Cut(item, "..")
		if !isRange {
			last = first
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
			return nil, fmt.Errorf("the range %q runs backwards", item)
		}
		for ; from < to; from *= 2 {
			values = append(values, from)
		}
		values = append(values, to)
	}
	return values, nil
}

// ParsePercent reads a percentage below 100, which must have its sign, as a share of one.
func ParsePercent(s string) (float64, error) {
	text, marked := strings.CutSuffix(strings.TrimSpace(s), "%")
	n, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
	switch {
	case err != nil || !(n >= 0 && n < 100):
		return 0, fmt.Errorf("cannot read %q: write a percentage below 100, like 0.5%%", s)
	case !marked && n != 0:
		return 0, fmt.Errorf("%q is ambiguous: write a percentage with its sign, like %s%%", s, text)
	}
	return n / 100, nil
}
