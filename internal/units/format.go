package units

import (
	"fmt"
	"math"
	"strconv"
)

// Number prints v with three significant digits, and all digits before the point.
func Number(v float64) string {
	decimals := 0
	for limit := 99.95; decimals < 4 && v != 0 && math.Abs(v) < limit; limit /= 10 {
		decimals++
	}
	return strconv.FormatFloat(v, 'f', decimals, 64)
}

func scaled(v, step float64, names ...string) string {
	for len(names) > 1 && v >= step-0.5 {
		v, names = v/step, names[1:]
	}
	return Number(v) + names[0]
}

// Nanoseconds prints a time such as "1.25 µs".
func Nanoseconds(ns float64) string { return scaled(ns, 1000, " ns", " µs", " ms", " s") }

// PerSecond prints a rate such as "4.20 M/s".
func PerSecond(v float64) string { return scaled(v, 1000, " /s", " k/s", " M/s", " G/s") }

// Throughput prints bytes per second in powers of 1000, such as "9.81 GB/s".
func Throughput(v float64) string { return scaled(v, 1000, " B/s", " kB/s", " MB/s", " GB/s", " TB/s") }

// Memory prints an amount of memory such as "12.5 KiB".
func Memory(v float64) string { return scaled(v, 1024, " B", " KiB", " MiB", " GiB") }

// Percent prints a share of one, such as "0.250%".
func Percent(share float64) string { return Number(100*share) + "%" }

// Size prints a number of bytes exactly, in a form that ParseSize reads.
func Size(n int) string {
	names := []string{"B", "KiB", "MiB", "GiB"}
	for len(names) > 1 && n != 0 && n%1024 == 0 {
		n, names = n/1024, names[1:]
	}
	return fmt.Sprintf("%d %s", n, names[0])
}
