package pubsub

import "time"

// bucket limits a rate of bytes. It may go into debt by one datagram, so that no
// rate is too low for any size.
type bucket struct {
	rate, burst float64 // bytes a second, and the most that can be saved up
	tokens      float64
	at          time.Duration
}

// newBucket returns a full bucket that saves up for the given time at most.
func newBucket(rate int, depth time.Duration) bucket {
	burst := float64(rate) * depth.Seconds()
	return bucket{rate: float64(rate), burst: burst, tokens: burst}
}

// wait returns how long after now the bucket is out of debt. A rate of 0 is no limit.
func (b *bucket) wait(now time.Duration) time.Duration {
	if b.rate == 0 {
		return 0
	}
	b.tokens = min(b.burst, b.tokens+b.rate*(now-b.at).Seconds())
	b.at = now
	return time.Duration(max(0, -b.tokens) / b.rate * float64(time.Second))
}

func (b *bucket) take(n int) { b.tokens -= float64(n) }
