package histogram

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

func TestQuantilesAgreeWithSorting(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		var halves [2]Histogram
		samples := make([]time.Duration, 1+random.IntN(2000))
		for i := range samples {
			samples[i] = time.Duration(random.Int64N(1 << random.IntN(maxBits+1)))
			halves[i%2].Record(samples[i])
		}
		h := &halves[0]
		h.Merge(&halves[1])
		slices.Sort(samples)
		for _, q := range []float64{0.001, 0.5, 0.99, 0.999, 1} {
			want := samples[int(math.Ceil(q*float64(len(samples))))-1]
			if got := h.Quantile(q); got < want || got > want+want/128 {
				t.Fatalf("quantile %v of %d samples is %d, want %d or up to 1%% more", q, len(samples), got, want)
			}
		}
		if h.Max() != slices.Max(samples) {
			t.Fatalf("Max is %d, want %d", h.Max(), slices.Max(samples))
		}
	}
}

func TestExtremes(t *testing.T) {
	var h Histogram
	if got := h.Quantile(0.5); got != 0 {
		t.Errorf("the median of nothing is %v", got)
	}
	h.Record(-1)
	h.Record(math.MaxInt64)
	if low, high := h.Quantile(0.5), h.Quantile(1); low != 0 || high < time.Hour {
		t.Errorf("got %v and %v, want 0 and over an hour", low, high)
	}
}

func BenchmarkRecord(b *testing.B) {
	h := new(Histogram)
	for d := time.Duration(0); b.Loop(); d++ {
		h.Record(200 + d&255)
	}
}
