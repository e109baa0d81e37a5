//go:build linux

package conformance_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/ringlane/ringlane/verbs"
	"github.com/ringlane/ringlane/verbs/conformance"
)

func ExampleChecks() {
	dev, err := verbs.Open("")
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	for _, check := range conformance.Checks() {
		switch err := check.Run(context.Background(), dev); {
		case err == nil:
			fmt.Println("ok     ", check.Name)
		case errors.Is(err, errors.ErrUnsupported):
			fmt.Println("absent ", check.Name)
		default:
			fmt.Println("FAILED ", check.Name, err)
		}
	}
}
