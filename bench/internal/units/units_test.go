package units

import (
	"fmt"
	"strings"
	"testing"
)

// check wants each text to give the value shown, or an error that contains what follows "!".
func check[T any](t *testing.T, parse func(string) (T, error), cases map[string]string) {
	t.Helper()
	for text, want := range cases {
		got, err := parse(text)
		if message, refused := strings.CutPrefix(want, "!"); refused {
			if err == nil || !strings.Contains(err.Error(), message) {
				t.Errorf("%q: got %v, %v; want an error with %q", text, got, err, message)
			}
		} else if err != nil || fmt.Sprint(got) != want {
			t.Errorf("%q: got %v, %v; want %s", text, got, err, want)
		}
	}
}

func TestParseSize(t *testing.T) {
	check(t, ParseSize, map[string]string{
		"64": "64", "64B": "64", " 64 bytes ": "64", "010": "10", "64k": "65536", "64K": "65536", "64KiB": "65536", "64 kib": "65536",
		"1Mi": "1048576", "1.5m": "1572864", "1G": "1073741824", "1_000": "1000", "1e3": "1000",
		"64kB": "!64KiB for powers of 1024, or 64000", "1MB": "!ambiguous", "1.000": "!ambiguous", "1.5": "!whole", "0": "!above zero",
		"": "!cannot read", "-1": "!cannot read", "0x40": "!cannot read", "64q": "!unknown unit", "1e99": "!too large",
	})
}

func TestParseCount(t *testing.T) {
	check(t, ParseCount, map[string]string{"100": "100", "10k": "10000", "1.5M": "1500000", "10k/s": "10000", "1KiB": "!unknown unit", "10.000": "!ambiguous"})
}

func TestParseDuration(t *testing.T) {
	check(t, ParseDuration, map[string]string{
		"1m30s": "1m30s", "1m 30s": "1m30s", "2 min": "2m0s", "5 Seconds": "5s", "200msec": "200ms", "1.5s": "1.5s",
		"10": "!10s or 10ms", "0s": "!above zero", "-1s": "!above zero", "1:30": "!cannot read",
	})
}

func TestParsePercent(t *testing.T) {
	check(t, ParsePercent, map[string]string{"5%": "0.05", "0.5 %": "0.005", "0": "0", "0.05": "!ambiguous", "0,5%": "!cannot read", "NaN%": "!cannot read", "100%": "!below 100"})
}

func TestParseList(t *testing.T) {
	check(t, func(s string) ([]int, error) { return ParseList(s, ParseSize) }, map[string]string{
		"64, 1k": "[64 1024]", "64,512": "[64 512]", "64..256": "[64 128 256]", "1,100..300": "[1 100 200 300]",
		"1,000": "!ambiguous", "4,096": "!ambiguous", "1k..64": "!backwards", "64,": "!cannot read", "64..": "!cannot read",
	})
}

func TestFormats(t *testing.T) {
	for want, got := range map[string]string{
		"0 ns": Nanoseconds(0), "999 ns": Nanoseconds(999.4), "1.00 µs": Nanoseconds(999.9), "12.3 ms": Nanoseconds(12_345_678),
		"100 k/s": PerSecond(99_990), "9.81 GB/s": Throughput(9.81e9), "1.50 KiB": Memory(1536), "0.250%": Percent(0.0025),
		"64 KiB": Size(65536), "1025 B": Size(1025),
	} {
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func FuzzParseList(f *testing.F) {
	f.Add("64..1MiB,1.5k")
	f.Fuzz(func(t *testing.T, text string) {
		sizes, _ := ParseList(text, ParseSize)
		for _, size := range sizes {
			if again, err := ParseSize(Size(size)); size < 1 || again != size {
				t.Errorf("%q gave %d, which prints as %q and reads back as %d, %v", text, size, Size(size), again, err)
			}
		}
	})
}
