// Package histogram counts durations in buckets less than 1% wide, in fixed memory and with a few
// instructions per sample. A Histogram is for one goroutine at a time.
package histogram

import (
	"math"
	"math/bits"
	"time"
)

const (
	precision = 7  // each power of two is split into 1<<precision buckets
	maxBits   = 42 // 73 minutes; anything longer shares the last bucket
)

// Histogram is ready for use as its zero value.
type Histogram struct {
	longest time.Duration
	counts  [(maxBits - precision + 1) << precision]uint64
}

// Record counts one duration.
func (h *Histogram) Record(d time.Duration) {
	h.longest = max(h.longest, d)
	v := uint64(min(max(d, 0), 1<<maxBits-1))
	shift := max(bits.Len64(v)-precision-1, 0)
	h.counts[shift<<precision+int(v>>shift)]++
}

// Merge adds the counts of another histogram.
func (h *Histogram) Merge(other *Histogram) {
	h.longest = max(h.longest, other.longest)
	for i := range h.counts {
		h.counts[i] += other.counts[i]
	}
}

// Max returns the longest duration, exactly.
func (h *Histogram) Max() time.Duration { return h.longest }

// Quantile returns the duration that the share q of the samples does not exceed, rounded up to
// the end of its bucket. It is 0 with no samples.
func (h *Histogram) Quantile(q float64) time.Duration {
	var total, seen uint64
	for _, n := range &h.counts {
		total += n
	}
	rank := max(uint64(math.Ceil(q*float64(total))), 1)
	for i, n := range &h.counts {
		if seen += n; seen >= rank {
			shift := max(i>>precision-1, 0)
			return min(time.Duration(i-shift<<precision+1)<<shift-1, h.longest)
		}
	}
	return 0
}
