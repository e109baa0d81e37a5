package units

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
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
		`"64K"`: "65536", "'64 KiB'\r\n": "65536", "\ufeff64\u00a0KiB": "65536", "“1M”": "1048576", "1T": "1099511627776", ".5k": "512",
		"65,536": "65536", "1,024 bytes": "1024", "1,500k": "!ambiguous", "1,5M": "!ambiguous", "64,128,": "!ambiguous",
		"1.5MB": `!"1.5MB" is ambiguous: write 1.5MiB for powers of 1024, or 1500000`, "1.2.3": "!cannot read", `"64`: "!cannot read",
	})
}

func TestParseCount(t *testing.T) {
	check(t, ParseCount, map[string]string{"100": "100", "10k": "10000", "1.5M": "1500000", "10k/s": "10000", "1KiB": "!unknown unit", "10.000": "!ambiguous",
		"10,000": "10000", "10 K/sec": "10000"})
}

func TestParseDuration(t *testing.T) {
	check(t, ParseDuration, map[string]string{
		"1m30s": "1m30s", "1m 30s": "1m30s", "2 min": "2m0s", "5 Seconds": "5s", "200msec": "200ms", "1.5s": "1.5s",
		"10": "!10s or 10ms", "0s": "!above zero", "-1s": "!above zero", "1:30": "!cannot read",
		"100 ms": "100ms", "100MS": "100ms", `"100ms"`: "100ms", "100 milliseconds": "100ms", "50 µs": "50µs", "50usec": "50µs", "+5s": "5s",
		"1 hour 30 mins": "1h30m0s", ".5s": "500ms", "1,5s": "!ambiguous", "0": "!above zero", "": "!cannot read", "s": "!cannot read",
	})
}

func TestParsePercent(t *testing.T) {
	check(t, ParsePercent, map[string]string{"5%": "0.05", "0.5 %": "0.005", "0": "0", "0.05": "!ambiguous", "0,5%": "!cannot read", "NaN%": "!cannot read", "100%": "!below 100"})
}

func TestParseList(t *testing.T) {
	check(t, func(s string) ([]int, error) { return ParseList(s, ParseSize) }, map[string]string{
		"64, 1k": "[64 1024]", "64,512": "[64 512]", "64..256": "[64 128 256]", "1,100..300": "[1 100 200 300]",
		"1,000": "!ambiguous", "4,096": "!ambiguous", "1k..64": "!backwards", "64,": "[64]", "64..": "!cannot read",
		"1-4": "[1 2 4]", "1 - 4": "[1 2 4]", "1 to 4": "[1 2 4]", "1 KiB .. 2 KiB": "[1024 2048]", "64 1 KiB 2k": "[64 1024 2048]",
		`["64", "1 k"]`: "[64 1024]", "'1;2'": "[1 2]", "1 000": "!ambiguous", "1,-4": "!negative", "1..2..4": "!cannot read", "": "!cannot read",
	})
}

func TestParsePowerOfTwo(t *testing.T) {
	check(t, ParsePowerOfTwo, map[string]string{"1MB": "1048576", "64 kB": "65536", "0.5M": "524288", "1.5MB": "!power of two", "1000": "!power of two"})
}

func TestOrZero(t *testing.T) {
	check(t, OrZero(ParseSize), map[string]string{"0": "0", "0 KiB": "0", "Off": "0", "010": "10", "0.5k": "512", "0q": "!unknown unit"})
	check(t, OrZero(ParseDuration), map[string]string{"0": "0s", "0ms": "0s", "none": "0s", "0m5s": "5s", "5": "!ambiguous"})
}

func TestParseBool(t *testing.T) {
	check(t, ParseBool, map[string]string{"1": "true", "T": "true", "Yes": "true", `"on"`: "true", "FALSE": "false", "off": "false", "2": `!"2"`, "": "!cannot read"})
}

func TestParseCores(t *testing.T) {
	check(t, ParseCores, map[string]string{
		"2": "[2]", "3,2": "[3 2]", "2 3": "[2 3]", "2-3": "[2 3]", "2..3": "[2 3]", "2–3": "[2 3]", "0-3, 8": "[0 1 2 3 8]", "[2, 3]": "[2 3]",
		"-1": "!negative", "3-2": "!backwards", "0-9999999": "!up to 8191", "0xf": `!"0xf"`, "1k": "!core numbers",
		strings.Repeat("0-8191,", 9): "!more than 65536",
	})
}

func TestParseNames(t *testing.T) {
	check(t, func(s string) ([]string, error) { return ParseNames(s, "shm", "tcp", "net-tcp") }, map[string]string{
		"shm tcp": "[shm tcp]", "TCP, shm,tcp,": "[tcp shm]", "NET_TCP": "[net-tcp]", "All": "[shm tcp net-tcp]", `"shm,tcp"`: "[shm tcp]",
		`"shm","tcp"`: "[shm tcp]", "['shm', 'tcp']": "[shm tcp]", "smh": `!"smh" is not one of shm, tcp, net-tcp`, ",": "!names nothing",
	})
}

func TestFields(t *testing.T) {
	check(t, func(s string) (string, error) { return strings.Join(Fields(s), "|"), nil }, map[string]string{
		"Net1, mlx5_1 192.168.8.0/24": "Net1|mlx5_1|192.168.8.0/24", "[::1]:80,[::2]": "[::1]:80|[::2]", "[": "",
	})
}

func TestEnv(t *testing.T) {
	check(t, func(s string) (int, error) {
		t.Setenv("RINGLANE_TEST_SIZE", s)
		size := 7
		err := Env(&size, "RINGLANE_TEST_SIZE", ParseSize)
		return size, err
	}, map[string]string{"": "7", `""`: "7", "1k": "1024", "1MB": `!RINGLANE_TEST_SIZE: "1MB" is ambiguous`})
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

// FuzzParse checks that what is accepted is in range and survives printing, and that the debris of
// a configuration file around a value changes nothing.
func FuzzParse(f *testing.F) {
	for _, seed := range []string{"64..1MiB,1.5k", "1 hour 30 min", "0-3, 8", `["shm", "tcp"]`, "10,000/s", "0.5 %", "on", "1e3"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		sizes, _ := ParseList(text, ParseSize)
		for _, size := range sizes {
			if again, err := ParseSize(Size(size)); size < 1 || again != size {
				t.Errorf("%q gave %d, which prints as %q and reads back as %d, %v", text, size, Size(size), again, err)
			}
		}
		if standard, err := time.ParseDuration(text); err == nil && standard > 0 {
			if d, err := ParseDuration(text); d != standard {
				t.Errorf("%q gave %v, %v; package time reads %v", text, d, err, standard)
			}
		}
		cores, _ := ParseCores(text)
		if slices.ContainsFunc(cores, func(core int) bool { return core < 0 || core > maxCore }) {
			t.Errorf("%q gave the cores %v", text, cores)
		}
		if saved := "\ufeff \"" + text + "\"\r\n"; !strings.Contains(text, `"`) && readings(saved) != readings(text) {
			t.Errorf("%q gave %s, but %q gave %s", text, readings(text), saved, readings(saved))
		}
	})
}

// readings returns what each parser makes of the text.
func readings(text string) string {
	return reading(ParseSize(text)) + reading(ParsePowerOfTwo(text)) + reading(OrZero(ParseCount)(text)) +
		reading(ParseDuration(text)) + reading(ParsePercent(text)) + reading(ParseBool(text)) +
		reading(ParseCores(text)) + reading(ParseList(text, ParseCount)) + reading(ParseNames(text, "shm", "tcp"))
}

func reading[T any](value T, err error) string { return fmt.Sprintln(value, err == nil) }
