//go:build !race

package race

// Sending comes before bytes are handed to a link.
func Sending() {}

// Received comes after bytes are taken from a link.
func Received() {}
