package units

import (
	"fmt"
	"math/big"
	"strconv"
	"strings"
	"time"
)

const digits = "0123456789"

// span splits s after its leading characters that are in set.
func span(s, set string) (head, rest string) {
	rest = strings.TrimLeft(s, set)
	return s[:len(s)-len(rest)], rest
}

// isGrouped reports whether a number has commas between its thousands, as 1,048,576 has.
func isGrouped(number string) bool {
	for i, group := range strings.Split(number, ",") {
		if len(group) != 3 && (i > 0 || group == "" || len(group) > 3) || i == 0 && group[0] == '0' {
			return false
		}
	}
	return true
}

// split returns the number in s, and its unit in lower case.
func split(s, example string) (*big.Rat, string, error) {
	unreadable := fmt.Errorf("cannot read %q: write it like %s", s, example)
	text := strings.TrimPrefix(strings.ToLower(Clean(s)), "+")
	number, unit := span(text, digits+"_.,")
	if len(text) > maxText || number == "" || number[0] == '_' {
		return nil, "", unreadable
	}
	var exponent string
	if rest, ok := strings.CutPrefix(unit, "e"); ok {
		if power, rest := span(rest, digits); len(power) == 1 || len(power) == 2 {
			exponent, unit = "e"+power, rest
		}
	}
	unit = strings.TrimFunc(unit, isBlank)
	if _, rest := span(unit, "abcdefghijklmnopqrstuvwxyz/"); rest != "" {
		return nil, "", unreadable
	}
	number = strings.ReplaceAll(number, "_", "")
	if strings.Contains(number, ",") {
		// With a multiplier, 1,500k is a whole number under either reading of the comma.
		if !isGrouped(number) || exponent != "" || strings.IndexAny(unit, "kmgt") == 0 {
			return nil, "", fmt.Errorf("%q is ambiguous: write one number, with a point for decimals and no commas", s)
		}
		number = strings.ReplaceAll(number, ",", "")
	}
	n, ok := new(big.Rat).SetString(number + exponent)
	if !ok {
		return nil, "", unreadable
	}
	if whole, part, _ := strings.Cut(number, "."); len(part) == 3 && whole != "0" && exponent+unit == "" {
		return nil, "", fmt.Errorf("%q is ambiguous: write %s%s without the point", s, whole, part)
	}
	return n, unit, nil
}

// scale returns n times factor, which must be a whole number above zero.
func scale(s string, n *big.Rat, factor int64) (int, error) {
	n = new(big.Rat).Mul(n, big.NewRat(factor, 1))
	switch {
	case !n.IsInt():
		return 0, fmt.Errorf("%q is not a whole number", s)
	case n.Sign() == 0:
		return 0, fmt.Errorf("%q must be above zero", s)
	case n.Num().BitLen() > min(48, strconv.IntSize-2):
		return 0, fmt.Errorf("%q is too large", s)
	}
	return int(n.Num().Int64()), nil
}

// ParseSize reads a number of bytes above zero. As in iperf and perftest, k, M, G and T alone are
// powers of 1024, like KiB and MiB. kB, MB and GB mean different things to different people, so
// they are refused with both readings.
func ParseSize(s string) (int, error) { return parseSize(s, false) }

// ParsePowerOfTwo reads a number of bytes that must be a power of two. It takes what [ParseSize]
// does, and also kB, MB and GB, since only their reading as powers of 1024 can be meant.
func ParsePowerOfTwo(s string) (int, error) {
	n, err := parseSize(s, true)
	if err == nil && n&(n-1) != 0 {
		return 0, fmt.Errorf("%q is not a power of two: write it like 64KiB or 1MiB", s)
	}
	return n, err
}

func parseSize(s string, binary bool) (int, error) {
	const example = "64, 64k, 64KiB or 1MiB"
	n, unit, err := split(s, example)
	if err != nil {
		return 0, err
	}
	if unit == "" || unit == "b" || unit == "byte" || unit == "bytes" {
		return scale(s, n, 1)
	}
	if power := strings.IndexByte("kmgt", unit[0]) + 1; power > 0 {
		switch suffix := unit[1:]; {
		case suffix == "" || suffix == "i" || suffix == "ib" || suffix == "b" && binary:
			return scale(s, n, 1<<(10*power))
		case suffix == "b":
			number, _ := n.Float64()
			return 0, fmt.Errorf("%q is ambiguous: write %g%ciB for powers of 1024, or %.0f for powers of 1000",
				s, number, "KMGT"[power-1], number*[]float64{1e3, 1e6, 1e9, 1e12}[power-1])
		}
	}
	return 0, fmt.Errorf("unknown unit in %q: write it like %s", s, example)
}

// ParseCount reads a count or a rate per second above zero, in which k is 1000 and M is a million.
func ParseCount(s string) (int, error) {
	const example = "100, 10k or 1.5M"
	n, unit, err := split(s, example)
	if err != nil {
		return 0, err
	}
	unit = strings.TrimSuffix(strings.TrimSuffix(unit, "/sec"), "/s")
	factor := map[string]int64{"": 1, "k": 1e3, "m": 1e6, "g": 1e9}[unit]
	if factor == 0 {
		return 0, fmt.Errorf("unknown unit in %q: write it like %s", s, example)
	}
	return scale(s, n, factor)
}

// timeUnits maps the names of units, in the singular, to those of package time.
var timeUnits = map[string]string{
	"nanosecond": "ns", "nsec": "ns", "nano": "ns",
	"microsecond": "us", "usec": "us", "µsec": "us", "μsec": "us", "micro": "us",
	"millisecond": "ms", "msec": "ms", "milli": "ms",
	"second": "s", "sec": "s",
	"minute": "m", "min": "m",
	"hour": "h", "hr": "h",
}

// ParseDuration reads a duration above zero, such as "100 ms", "1m30s" or "2 minutes".
// It must have a unit.
func ParseDuration(s string) (time.Duration, error) {
	text := strings.Join(strings.FieldsFunc(strings.ToLower(Clean(s)), isBlank), "")
	if _, rest := span(text, digits+"."); rest == "" && strings.Trim(text, "0.") != "" {
		return 0, fmt.Errorf("%q is ambiguous: write %[2]ss or %[2]sms", s, text)
	}
	var standard strings.Builder
	for text != "" {
		number, rest := span(text, digits+"+.,")
		if strings.Contains(number, ",") {
			return 0, fmt.Errorf("%q is ambiguous: write one time, with a point for decimals and no commas", s)
		}
		end := strings.IndexAny(rest+"0", digits+"+.,")
		unit := rest[:end]
		if short, ok := timeUnits[strings.TrimSuffix(unit, "s")]; ok {
			unit = short
		}
		standard.WriteString(number + unit)
		text = rest[end:]
	}
	d, err := time.ParseDuration(standard.String())
	if err != nil || d <= 0 {
		return 0, fmt.Errorf("cannot read %q: write a time above zero, like 200ms, 5s or 1m30s", s)
	}
	return d, nil
}

// ParsePercent reads a percentage below 100, which must have its sign, as a share of one.
func ParsePercent(s string) (float64, error) {
	text, marked := strings.CutSuffix(Clean(s), "%")
	n, err := strconv.ParseFloat(strings.TrimFunc(text, isBlank), 64)
	switch {
	case err != nil || !(n >= 0 && n < 100):
		return 0, fmt.Errorf("cannot read %q: write a percentage below 100, like 0.5%%", s)
	case !marked && n != 0:
		return 0, fmt.Errorf("%q is ambiguous: write a percentage with its sign, like %s%%", s, text)
	}
	return n / 100, nil
}
